// A paper account's step in one call: the update, the forecasts, the simulator, and the orders and fills that result.
//
// trading/paper_engine.py builds it. Whatever is rare, such as a warning, goes back to its `listener`.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "live_update.hpp"
#include "sim/environment.hpp"
#include "sim_batch.hpp"
#include "stream.hpp"

using namespace leadline;

namespace {

using sim::require, sim::structs_of;
using Builder = EventBuilder<int64_t, TradeQueue>;
using Words = nb::ndarray<int64_t, nb::c_contig, nb::device::cpu>;

// Some horizons of one stream. `places` says where its extra features stand among the account's.
struct LiveSignal {
  nb::object owner;
  Stream* stream;
  std::vector<int64_t> horizons, places;
  float ticks_per_model_tick;
  int outputs;  // of each horizon, from the start of kSignalOutputs
};

constexpr Forecast kSignalOutputs[] = {kExpectedMove, kUp, kMove};

// An agent's part of the account, as doubles that trading/paper_agent.py owns and names.
struct LiveAgent {
  double quotes, unit, decay, min_volatility;
  double squares, weights, held, side;  // the first two give the mid's volatility
  double volatility, account_inputs[sim::kAccountInputs];
};

// Turns a journal into named tuples, with the arithmetic of trading/contract.py.
struct StepWriter {
  nb::object step_type, order_type, fill_type;
  nb::tuple sides, actions, types, liquidities, reasons;
  double tick_nanos, lot_nanos, cash_unit, money_scale;

  nb::object operator()(const sim::AccountParams& params, const sim::JournalRow* rows, int64_t count) const {
    nb::list orders, fills;
    for (const sim::JournalRow* row = rows; row != rows + count; ++row) {
      const double price = double(row->price) * tick_nanos / 2e9, qty = double(row->lots) * lot_nanos / 1e9;
      const nb::handle side = sides[row->side > 0];
      if (row->kind == sim::kFill) {
        const double worth = std::abs(sim::lot_worth(params, double(row->price)));
        const double fee =
            double(row->lots) * (params.fee_per_lot[row->subtype] + params.fee_rate[row->subtype] * worth);
        const double money = std::rint(fee * cash_unit * money_scale) / money_scale + 0.0;
        fills.append(
            fill_type(row->ts, side, price, qty, money, liquidities[row->subtype], row->order, reasons[row->reason]));
      } else if (row->kind == sim::kOrderSent || row->kind == sim::kCancelSent) {
        const nb::object limit = row->subtype == sim::kMarket ? nb::none() : nb::cast(price);
        orders.append(order_type(row->ts, actions[row->kind == sim::kCancelSent], row->order, side, qty,
                                 types[row->subtype], limit, reasons[row->reason]));
      }
    }
    return step_type(orders, fills);
  }
};

class PaperEngine {
 public:
  // `account` holds the arrays of one account by their names in `SimBatch`, which are changed in place.
  PaperEngine(nb::dict account, nb::dict terms, nb::object listener)
      : events{nb::cast<int64_t>(terms["gap_ns"])}, account_(account), listener_(listener) {
    const auto whole = [&](const char* name) { return nb::cast<int64_t>(terms[name]); };
    const auto real = [&](const char* name) { return nb::cast<double>(terms[name]); };
    const auto names = [&](const char* name) { return nb::cast<nb::tuple>(terms[name]); };
    is_bars_ = nb::cast<bool>(terms["is_bars"]);
    reader_ = {whole("tick_nanos"), whole("lot_nanos"), whole("max_ticks"), whole("latest_ns")};
    writer_ = {terms["Step"],
               terms["Order"],
               terms["Fill"],
               nb::make_tuple("sell", "buy"),
               nb::make_tuple("new", "cancel"),
               names("order_types"),
               names("liquidities"),
               names("reasons"),
               real("tick_nanos"),
               real("lot_nanos"),
               real("cash_unit"),
               real("money_scale")};
    earliest_ts_ = whole("earliest_ts"), columns_ = whole("columns");
    for (const nb::handle name : nb::tuple(terms["features"])) feature_names_.push_back(nb::str(name).c_str());
    features_.resize(feature_names_.size()), moves_.resize(2 * columns_), journal_.resize(64);

    batch_.count = 1, batch_.records_orders = true, batch_.columns = columns_, batch_.tick_nanos = reader_.tick_nanos;
    batch_.ts = ts_, batch_.outage_ts = outage_ts_, batch_.values = values_, batch_.moves = moves_.data();
    batch_.journal_counts = &journal_count_;
    const auto orders = nb::cast<Out<int64_t, 4>>(account["orders"], /*convert=*/false);
    const int64_t group = orders.shape(1);
    batch_.members = group - 1, batch_.slots = orders.shape(2);
    batch_.orders = structs_of<sim::Order>("orders", orders, 1, group, batch_.slots);
    batch_.params = structs_of<sim::AccountParams>("params", nb::cast<Out<int64_t, 2>>(account["params"], false), 1);
    batch_.accounts =
        structs_of<sim::Account>("accounts", nb::cast<Out<int64_t, 3>>(account["accounts"], false), 1, group);
    batch_.consumed = structs_of<sim::ConsumedLiquidity>(
        "consumed", nb::cast<Out<int64_t, 4>>(account["consumed"], false), 1, group, sim::kConsumedSlots);
    require(batch_.members <= columns_, "each member needs a column of moves");
    if (account.contains("layout")) {
      batch_.rows = 2;
      add_user_strategy(batch_, account, width());
      require(2 * batch_.layout->horizons == columns_, "the layout does not fit the forecasts");
      user_row_ = nb::cast<Out<double, 2>>(account["user_rows"], false).data();
      user_features_ = batch_.layout->features;
    }
    for (const char* name : {"accounts", "orders", "consumed", "user_accounts", "user_slots", "user_states"}) {
      if (!account.contains(name)) continue;
      const Words words = nb::cast<Words>(account[name], false);
      backups_.push_back({words.data(), std::vector<int64_t>(words.size())});
    }
    check();
  }

  void add_signal(nb::object stream, std::vector<int64_t> horizons, std::vector<int64_t> places,
                  float ticks_per_model_tick, int outputs) {
    require(outputs > 0 && outputs <= kForecasts, "no such outputs");
    signals_.push_back({stream, nb::cast<Stream*>(stream), horizons, places, ticks_per_model_tick, outputs});
    int64_t columns = 0;
    for (const LiveSignal& signal : signals_) columns += signal.horizons.size() * signal.outputs;
    require(columns <= columns_, "too many columns");
    for (const int64_t horizon : horizons)
      require(horizon >= 0 && horizon < signals_.back().stream->horizons(), "no such horizon");
  }

  // At each decision, `policy()` reads `agent`, and the forecasts and features in `inputs`, and returns an action.
  void set_agent(Out<double, 1> agent, Out<double, 1> inputs, nb::object policy) {
    agent_ = structs_of<LiveAgent>("agent", agent), agent_inputs_ = inputs.data(), policy_ = policy;
    user_features_ = int64_t(inputs.size()) - columns_, batch_.targets = actions_;
  }

  // A place counts the account's features, or from -1 down those of `feed`, which may be None.
  void set_user_features(std::vector<int64_t> places, nb::object feed) {
    feed_ = feed.is_none() ? nullptr : nb::cast<Feed*>(feed), feed_owner_ = feed;
    require(int64_t(places.size()) == user_features_, "the features do not fit");
    for (const int64_t place : places)
      require(place < int64_t(features_.size()) && -place <= (feed_ ? feed_->width() : 0), "no such feature");
    user_places_ = places;
  }

  // Checks a state that was written from outside.
  void check() const {
    for (int64_t i = 0; i <= batch_.members; ++i) check_account(batch_, i);
  }

  // A market's `prints` know more than an update's trades: funding, and which orders each trade filled.
  nb::object step(nb::handle ts, nb::handle bid_px, nb::handle bid_sz, nb::handle ask_px, nb::handle ask_sz,
                  nb::handle trades, nb::handle features, nb::handle prints, nb::handle matched) {
    if (is_bars_) raise_error("This account trades bars. Call step_bar.");
    const int64_t now = reader_.time(ts);
    reader_.trades(trades, now, trades_);
    Levels book = {};
    const bool is_valid = reader_.book(bid_px, bid_sz, ask_px, ask_sz, book);
    Builder next = events;
    const Builder::Outcome outcome = next.add_book(now, is_valid ? &book : nullptr, trades_);
    if (outcome.status != kTimeBackwards) next.expire_trades(now);
    return trade(next, outcome, reinterpret_cast<const int64_t*>(&book), features, prints, matched);
  }

  nb::object step_bar(nb::handle ts, nb::handle open, nb::handle high, nb::handle low, nb::handle close,
                      nb::handle volume, nb::handle features, nb::handle prints, nb::handle matched) {
    if (!is_bars_) raise_error("This account trades a book. Call step.");
    const int64_t now = reader_.time(ts);
    BarOf<int64_t> bar = {};
    const bool is_valid = reader_.bar({read_number("open", open), read_number("high", high), read_number("low", low),
                                       read_number("close", close), read_number("volume", volume)},
                                      bar);
    Builder next = events;
    const Builder::Outcome outcome = {is_valid ? next.add_bar(now, bar) : kBadNumber};
    return trade(next, outcome, reinterpret_cast<const int64_t*>(&bar), features, prints, matched);
  }

  nb::object close_segment(bool is_foreseen) {
    return transact([&] { close(sim::kNever, is_foreseen); });
  }

  // Runs the event at which a user's compiled function failed again, as plain Python. It changes nothing.
  void repeat_in_python() {
    const int64_t python_from = std::exchange(batch_.python_from, 0);
    batch_.journal_capacity = 0;
    if (!batch_.overlap) batch_.accounts->in_segment = batch_.accounts->working = 0;
    run_batch();
    batch_.python_from = python_from;
    restore();
  }

  Builder events;
  Status status = kWaiting;
  std::vector<int64_t> last_values;  // of the last event
  int64_t sample_ns = 0;
  bool has_volume = false;  // until a bar has some, the feed may give none
  bool is_warm = false;     // the streams go on from a warm-up, so the first event must not reset them

 private:
  int width() const { return is_bars_ ? sim::Bar<int64_t>::kWidth : sim::Book<int64_t>::kWidth; }

  // `next` has seen the update. It replaces `events` once nothing can refuse the update.
  nb::object trade(Builder& next, const Builder::Outcome& outcome, const int64_t* values, nb::handle features,
                   nb::handle prints, nb::handle matched) {
    if (!is_event(outcome.status)) {
      events = std::move(next), status = outcome.status;
      return writer_(*batch_.params, nullptr, 0);
    }
    if (!read_features(feature_names_, features, features_)) listener_("bad features", 0);
    const int64_t now = next.last_event_ts, silent_since = events.last_ts;
    const bool is_first = outcome.status == kFirst, is_after_gap = is_first && events.last_event_ts >= 0;
    if (is_first && !batch_.accounts->last_ts) listener_("first", mid_of(values));
    has_volume |= is_bars_ && values[4];
    read_prints(now, outcome.trades, prints, matched);
    forecast(now, is_first, values, outcome.trades);
    const auto run_event = [&] {
      if (is_first) close(now, /*is_foreseen=*/false);
      load_rows(!is_first);
      ts_[batch_.rows] = now, outage_ts_[batch_.rows] = outcome.outage_ts;
      put_values(batch_.rows++, values);
      batch_.next_segment_ts = -1, batch_.prints = prints_.data(), batch_.print_count = prints_.size();
      simulate();
    };
    if (agent_) choose_action(now, is_first, values, run_event);
    const nb::object step = transact(run_event);
    events = std::move(next), status = outcome.status, is_warm = false;
    last_values.assign(values, values + width());
    if (is_after_gap && batch_.accounts->exchange.position) listener_("held", silent_since);
    const auto& counts = batch_.accounts->counts;
    const int rules_that_cut = !!counts.cut_by_limit + !!counts.cut_by_kelly + !!counts.cut_by_margin;
    if (std::exchange(rules_that_cut_, rules_that_cut) < rules_that_cut) listener_("cut", 0);
    if (now < earliest_ts_ && !std::exchange(warned_of_time_, true)) listener_("early", now);
    if (const auto* user = batch_.user_accounts; user && user->dropped && !std::exchange(warned_of_room_, true))
      listener_("dropped", 0);
    return step;
  }

  int64_t mid_of(const int64_t* values) const { return is_bars_ ? 2 * values[3] : values[0] + values[2 * kLevels]; }

  // An agent observes its account after the event's fills, so the event is first run with no action, and undone.
  template <typename Work>
  void choose_action(int64_t now, bool is_first, const int64_t* values, const Work& run_event) {
    LiveAgent& agent = *agent_;
    const sim::AccountParams& params = *batch_.params;
    sim::Account& account = *batch_.accounts;
    const double move = is_first ? 0 : double(mid_of(values) - mid_of(last_values.data()));
    agent.squares = agent.decay * agent.squares + move * move, agent.weights = agent.decay * agent.weights + 1;
    actions_[0] = actions_[1] = sim::kNoAction;
    if (!is_first && account.in_segment && account.strategy_state.events % params.decide_every) return;

    actions_[0] = actions_[1] = sim::kReportCap;
    transact(run_event);
    const double side = double(sim::sign(account.local.position));
    agent.held = side && side == agent.side ? agent.held + 1 : 0, agent.side = side;
    agent.volatility =
        float(std::max(std::sqrt(params.decide_every * agent.squares / agent.weights), agent.min_volatility));
    sim::EnvState env = {};
    env.held = int64_t(agent.held), env.cap = account.intent.target, env.unit = agent.unit;
    sim::Journal no_journal = {};
    const sim::StrategyContext ctx = {params, account, batch_.orders, batch_.slots, batch_.consumed, no_journal, 0};
    float inputs[sim::kAccountInputs];
    if (is_bars_) {
      write_account_inputs(ctx, env, now, sim::Bar<int64_t>{values}, agent.volatility, agent.quotes, inputs);
    } else {
      write_account_inputs(ctx, env, now, sim::Book<int64_t>{values}, agent.volatility, agent.quotes, inputs);
    }
    std::copy_n(inputs, sim::kAccountInputs, agent.account_inputs);
    restore();
    actions_[0] = actions_[1] = nb::cast<int64_t>(policy_());
  }

  // Widening hides the queue at a locked price, so trades then stop just short of theirs.
  void read_prints(int64_t now, const TradeQueue::Trades& trades, nb::handle prints, nb::handle matched) {
    prints_.clear();
    if (prints.is_none()) {
      for (const auto& [ts, price, size, side, start, stop] : trades) {
        prints_.push_back({0, now - ts, side, price - side * (events.widen_locked_by != 0), size, 0, 0, 0});
      }
      return;
    }
    const auto given = nb::cast<In<int64_t, 2>>(prints, false), orders = nb::cast<In<int64_t, 2>>(matched, false);
    const sim::Print* first = structs_of<const sim::Print>("prints", given, given.shape(0));
    prints_.assign(first, first + given.shape(0));
    batch_.matched = structs_of<const sim::MatchedOrder>("matched", orders, orders.shape(0));
    for (sim::Print& print : prints_) {
      print.event = 0;
      require(print.match_start >= 0 && print.match_stop <= int64_t(orders.shape(0)), "no such match");
    }
  }

  // Fills both rows of the moves, and what a user's function or an agent reads.
  void forecast(int64_t now, bool is_first, const int64_t* values, const TradeQueue::Trades& trades) {
    const double tick = double(reader_.tick_nanos) / 1e9, lot = double(reader_.lot_nanos) / 1e9;
    double real[4 * kLevels], traded_lots[2] = {};
    for (int i = 0; i < width(); ++i)
      real[i] = double(values[i]) * ((is_bars_ ? i == 4 : i / kLevels % 2) ? lot : tick);
    for (const auto& trade : trades) traded_lots[trade[3] < 0] += trade[3] ? double(trade[2]) : 0;
    const TradeTotals traded = {traded_lots[0] * lot, traded_lots[1] * lot, double(trades.size())};
    const BarOf<double> bar = {real[0], real[1], real[2], real[3], real[4]};
    LevelsOf<double> book;
    if (!is_bars_) std::memcpy(&book, real, sizeof book);

    float* move = moves_.data();
    for (const LiveSignal& signal : signals_) {
      if (is_first && !is_warm) signal.stream->feed.reset();
      const float* p = is_bars_ ? signal.stream->advance(features_, signal.places, now, bar)
                                : signal.stream->advance(features_, signal.places, now, book, traded);
      for (size_t i = 0; i < signal.horizons.size(); ++i) {
        const float* forecast = p + kForecasts * signal.horizons[i];
        for (int k = 0; k < signal.outputs; ++k) move[k * signal.horizons.size() + i] = forecast[kSignalOutputs[k]];
        move[i] *= signal.ticks_per_model_tick;
      }
      move += signal.horizons.size() * signal.outputs;
    }
    std::copy_n(moves_.data(), columns_, moves_.data() + columns_);
    if (!user_row_ && !agent_) return;

    if (feed_ && is_first && !is_warm) feed_->reset();
    if (feed_) is_bars_ ? feed_->step(now, bar) : feed_->step(now, book, traded);
    double* out = std::copy_n(moves_.data(), columns_, agent_ ? agent_inputs_ : user_row_ + 2);
    for (const int64_t place : user_places_) *out++ = place < 0 ? feed_->inputs()[-1 - place] : features_[place];
    if (agent_) return;
    const sim::UserLayout& layout = *batch_.layout;
    user_row_[0] = quantity_of(layout, traded_lots[0]), user_row_[1] = quantity_of(layout, traded_lots[1]);
    std::copy_n(user_row_, layout.inputs, user_row_ + layout.inputs);
  }

  void put_values(int64_t row, const int64_t* values) {
    std::copy_n(values, width(), values_ + row * width());
    if (is_bars_ && !has_volume) values_[row * width() + 4] = -1;
  }

  // Starts the batch, with the last event as its first row if the segment goes on from that.
  void load_rows(bool continues) {
    batch_.rows = batch_.overlap = continues, batch_.print_count = 0, batch_.sample_ns = sample_ns;
    require(continues ? int(last_values.size()) == width() : !batch_.accounts->in_segment, "the last event is missing");
    if (continues) ts_[0] = events.last_event_ts, put_values(0, last_values.data());
  }

  void close(int64_t next_ts, bool is_foreseen) {
    if (events.last_event_ts < 0) return;
    load_rows(true);
    batch_.next_segment_ts = next_ts, batch_.end_is_foreseen = is_foreseen;
    simulate();
  }

  void run_batch() { simulate_account(batch_, 0, is_bars_); }

  // Appends to the journal, which counts on past its end.
  void simulate() {
    const int64_t used = std::min<int64_t>(journal_rows_, journal_.size() - 1);
    batch_.journal = journal_.data() + used, batch_.journal_capacity = journal_.size() - used;
    run_batch();
    journal_rows_ += journal_count_;
  }

  void restore() {
    for (const auto& [words, backup] : backups_) std::copy(backup.begin(), backup.end(), words);
  }

  // Returns the step that `work` leads to. If the account fails, it is put back as it was, and the listener raises.
  template <typename Work>
  nb::object transact(const Work& work) {
    for (auto& [words, backup] : backups_) std::copy_n(words, backup.size(), backup.data());
    for (;; restore()) {
      journal_rows_ = 0;
      work();
      const bool failed = batch_.user_accounts && batch_.user_accounts->failed;
      if (failed || batch_.accounts->overflowed) {
        restore();
        listener_(failed ? "failed" : "overflowed", ts_[batch_.rows - 1]);
        throw std::logic_error("the listener must raise");
      }
      if (journal_rows_ < int64_t(journal_.size())) return writer_(*batch_.params, journal_.data(), journal_rows_);
      journal_.resize(2 * journal_rows_);
    }
  }

  nb::dict account_;
  nb::object listener_, feed_owner_, policy_;
  int rules_that_cut_ = 0;
  bool is_bars_, warned_of_time_ = false, warned_of_room_ = false;
  UpdateReader reader_;
  StepWriter writer_;
  std::vector<LiveSignal> signals_;
  Feed* feed_ = nullptr;  // of the built-in features that a user's function or an agent reads
  std::vector<int64_t> user_places_;
  int64_t user_features_ = 0, actions_[2] = {};
  LiveAgent* agent_ = nullptr;
  std::vector<std::pair<int64_t*, std::vector<int64_t>>> backups_;

  sim::SimBatch batch_ = {};
  int64_t earliest_ts_, columns_, journal_count_ = 0, journal_rows_ = 0;
  int64_t ts_[2] = {}, outage_ts_[2] = {}, values_[2 * 4 * kLevels] = {};
  double *user_row_ = nullptr, *agent_inputs_ = nullptr;
  std::vector<std::string> feature_names_;
  std::vector<double> features_;
  std::vector<float> moves_;
  TradeQueue::Trades trades_;
  std::vector<sim::Print> prints_;
  std::vector<sim::JournalRow> journal_;
};

}  // namespace

void bind_paper(nb::module_& module) {
  nb::class_<PaperEngine>(module, "PaperEngine")
      .def(nb::init<nb::dict, nb::dict, nb::object>())
      .def("add_signal", &PaperEngine::add_signal)
      .def("set_user_features", &PaperEngine::set_user_features, "places"_a, "feed"_a.none())
      .def("set_agent", &PaperEngine::set_agent, "agent"_a.noconvert(), "inputs"_a.noconvert(), "policy"_a)
      .def("check", &PaperEngine::check)
      .def("step", &PaperEngine::step, "ts"_a.none(), "bid_px"_a.none(), "bid_sz"_a.none(), "ask_px"_a.none(),
           "ask_sz"_a.none(), "trades"_a.none(), "features"_a.none(), "prints"_a = nb::none(), "matched"_a = nb::none())
      .def("step_bar", &PaperEngine::step_bar, "ts"_a.none(), "open"_a.none(), "high"_a.none(), "low"_a.none(),
           "close"_a.none(), "volume"_a.none(), "features"_a.none(), "prints"_a = nb::none(), "matched"_a = nb::none())
      .def("close_segment", &PaperEngine::close_segment)
      .def("repeat_in_python", &PaperEngine::repeat_in_python)
      .def_ro("events", &PaperEngine::events)
      .def_prop_rw(
          "status", [](const PaperEngine& engine) { return int(engine.status); },
          [](PaperEngine& engine, int status) { engine.status = Status(status); })
      .def_rw("last_values", &PaperEngine::last_values)
      .def_rw("sample_ns", &PaperEngine::sample_ns)
      .def_rw("has_volume", &PaperEngine::has_volume)
      .def_rw("is_warm", &PaperEngine::is_warm);
}

// Bindings for the simulator and the agents' environment. Their structures cross as rows of eight-byte words.
#include "sim_batch.hpp"
#include "sim_layout.hpp"
#include "simd.hpp"

using namespace leadline::sim;

namespace {

// Fills in what the simulator and the environment both take: the market, and the accounts' parameters.
template <typename Number>
SimBatch new_batch(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 2> prints, In<int64_t, 2> matched,
                   In<int64_t, 1> outage_ts, In<int64_t, 2> params, int64_t tick_nanos, int64_t sample_ns) {
  SimBatch batch = {};
  batch.rows = ts.size(), batch.print_count = prints.shape(0), batch.count = params.shape(0);
  batch.ts = ts.data(), batch.tick_nanos = tick_nanos, batch.sample_ns = sample_ns;
  const bool is_bars = values.shape(1) == Bar<Number>::kWidth;
  batch.values = data_of("values", values, batch.rows, is_bars ? Bar<Number>::kWidth : Book<Number>::kWidth);
  batch.prints = structs_of<const Print>("prints", prints, batch.print_count);
  batch.matched = structs_of<const MatchedOrder>("matched", matched, matched.shape(0));
  if (outage_ts.size()) batch.outage_ts = data_of("outage_ts", outage_ts, batch.rows);
  batch.params = structs_of<const AccountParams>("params", params, batch.count);
  require(batch.rows > 0 && tick_nanos > 0, "no events, or no tick");
  return batch;
}

// With `kIsBuiltIn`, the loop has no code for a table of orders, an ensemble or a user's function, and gains a tenth.
template <template <typename> class View, typename Number, bool kIsBuiltIn = false>
__attribute__((flatten)) void run_one(SimBatch batch, int64_t index) {
  if (kIsBuiltIn) batch.members = batch.table_rows = batch.parked_slots = 0, batch.layout = nullptr;
  const int64_t slot = index * (1 + batch.members);
  const AccountParams params = batch.params[index];
  Account account = batch.accounts[slot];
  Performance* const performance = batch.performance ? batch.performance + index : nullptr;
  TakerOrder takers[kMaxTakers];
  std::vector<double> row(batch.layout ? batch.layout->row_width : 0);
  run_account<View, Number>(batch, index, params, account, batch.orders + slot * (batch.slots + 2 * batch.parked_slots),
                            batch.consumed + slot * kConsumedSlots, performance,
                            user_context(batch, index, takers, row.data()));
  batch.accounts[slot] = account;
}

template <typename Number>
void describe_events(In<int64_t, 1> layout_words, In<Number, 2> values, In<double, 2> inputs, Out<double, 2> rows) {
  const UserLayout layout = *structs_of<const UserLayout>("layout", layout_words);
  const size_t width = values.shape(1) == Bar<Number>::kWidth ? Bar<Number>::kWidth : Book<Number>::kWidth;
  require_shape("values", values, {rows.shape(0), width});
  require_shape("inputs", inputs, {rows.shape(0), size_t(layout.inputs)});
  require(rows.shape(1) == 1 + width + layout.inputs, "the rows do not fit");
  nb::gil_scoped_release release;
  for (size_t i = 0; i < rows.shape(0); ++i) {
    if (width == Bar<Number>::kWidth) {
      describe_event(layout, Bar<Number>{&values(i, 0)}, &inputs(i, 0), &rows(i, 0));
    } else {
      describe_event(layout, Book<Number>{&values(i, 0)}, &inputs(i, 0), &rows(i, 0));
    }
  }
}

template <typename Number>
void book_changes(In<Number, 2> values, Out<int32_t, 1> changes) {
  require_shape("values", values, {changes.size(), Book<Number>::kWidth});
  nb::gil_scoped_release release;
  for (size_t i = 0; i < changes.size(); ++i)
    changes(i) = i ? Book<Number>{&values(i, 0)}.changes_from({&values(i - 1, 0)}) : kAnyChange;
}

template <typename Number>
void simulate(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 2> prints, In<int64_t, 2> matched,
              In<float, 2> moves, In<int64_t, 1> targets, In<int64_t, 1> outage_ts, In<int32_t, 1> changes,
              In<int64_t, 2> order_table, In<int64_t, 2> params, Out<int64_t, 3> accounts, Out<int64_t, 4> orders,
              Out<int64_t, 4> consumed, Out<int64_t, 3> journal, Out<int64_t, 1> journal_counts, int64_t overlap,
              bool records_orders, int64_t first_event, int64_t tick_nanos, int64_t sample_ns, int64_t next_segment_ts,
              bool end_is_foreseen, int64_t parked_slots, Out<int64_t, 2> performance, nb::dict user, int64_t threads) {
  SimBatch batch = new_batch(ts, values, prints, matched, outage_ts, params, tick_nanos, sample_ns);
  const int64_t group = accounts.shape(1);
  batch.overlap = overlap, batch.first_event = first_event, batch.next_segment_ts = next_segment_ts;
  batch.end_is_foreseen = end_is_foreseen;
  batch.members = group - 1, batch.parked_slots = parked_slots, batch.slots = orders.shape(2) - 2 * parked_slots;
  batch.columns = moves.shape(1), batch.table_rows = order_table.shape(0);
  batch.journal_capacity = journal.shape(1), batch.records_orders = records_orders;
  batch.moves = data_of("moves", moves, batch.rows);
  if (targets.size()) batch.targets = data_of("targets", targets, batch.rows);
  if (changes.size()) batch.changes = data_of("changes", changes, batch.rows);
  batch.order_table = structs_of<const TableOrder>("order_table", order_table, batch.table_rows);
  batch.accounts = structs_of<Account>("accounts", accounts, batch.count, group);
  batch.orders = structs_of<Order>("orders", orders, batch.count, group, orders.shape(2));
  batch.consumed = structs_of<ConsumedLiquidity>("consumed", consumed, batch.count, group, kConsumedSlots);
  batch.journal = structs_of<JournalRow>("journal", journal, batch.count, batch.journal_capacity);
  batch.journal_counts = data_of("journal_counts", journal_counts, batch.count);
  if (performance.size()) batch.performance = structs_of<Performance>("performance", performance, batch.count);
  if (user.size()) add_user_strategy(batch, user, values.shape(1));

  require(batch.overlap == 0 || batch.overlap == 1, "`overlap` is neither 0 nor 1");
  require(group > 0 && batch.members <= batch.columns, "each member needs a column of moves");
  require(!parked_slots || (parked_slots > 0 && !batch.members), "an ensemble parks no orders");
  for (int64_t i = 0; i < batch.print_count; ++i) {
    require(batch.prints[i].match_start >= 0 && batch.prints[i].match_stop <= int64_t(matched.shape(0)),
            "no such match");
  }
  for (int64_t i = 0; i < batch.count * group; ++i) {
    require(!batch.accounts[i].in_segment || batch.overlap == 1, "the last event is missing");
    check_account(batch, i);
  }
  for (int64_t i = 0; i < batch.table_rows; ++i)
    require(absolute(batch.order_table[i].side) == 1, "an order has no side");

  constexpr bool kIsCached = std::is_same_v<Number, int32_t>;  // a loop for each type would take long to compile
  const bool is_built_in = !(batch.members || batch.table_rows || batch.parked_slots || batch.layout);
  const auto run = values.shape(1) == Bar<Number>::kWidth ? run_one<Bar, Number>
                   : is_built_in                          ? run_one<Book, Number, kIsCached>
                                                          : run_one<Book, Number>;
  nb::gil_scoped_release release;
  leadline::parallel_for(batch.count, threads, [&](int64_t index) { run(batch, index); });
}

template <template <typename> class View, typename Number>
__attribute__((flatten)) void step_all(const SimBatch batch, const EnvBatch envs) {
  for (int64_t i = 0; i < batch.count; ++i) step_env<View, Number>(batch, envs, i, batch.accounts[i], envs.states[i]);
}

template <typename Number>
void step_envs(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 2> prints, In<int64_t, 2> matched,
               In<int64_t, 1> outage_ts, In<int64_t, 2> params, Out<int64_t, 2> accounts, Out<int64_t, 3> orders,
               Out<int64_t, 3> consumed, In<int64_t, 1> print_start, In<int8_t, 1> segment_start, In<float, 2> features,
               In<float, 1> signs, In<float, 1> volatility, In<int64_t, 1> config, Out<int64_t, 2> states,
               In<int64_t, 2> actions, Out<float, 2> observation, Out<float, 2> last_observation, Out<float, 2> outcome,
               Out<int64_t, 1> scripted, Out<int64_t, 2> performance, int64_t tick_nanos, int64_t sample_ns) {
  SimBatch batch = new_batch(ts, values, prints, matched, outage_ts, params, tick_nanos, sample_ns);
  batch.slots = kStrategySlots;
  batch.accounts = structs_of<Account>("accounts", accounts, batch.count);
  batch.orders = structs_of<Order>("orders", orders, batch.count, batch.slots);
  batch.consumed = structs_of<ConsumedLiquidity>("consumed", consumed, batch.count, kConsumedSlots);
  if (performance.size()) batch.performance = structs_of<Performance>("performance", performance, batch.count);

  EnvBatch envs = {};
  envs.config = structs_of<const EnvConfig>("config", config);
  const int64_t width = envs.config->width;
  envs.print_start = data_of("print_start", print_start, batch.rows + 1);
  envs.segment_start = data_of("segment_start", segment_start, batch.rows + 1);
  envs.features = data_of("features", features, batch.rows, width);
  envs.signs = data_of("signs", signs, width);
  envs.volatility = data_of("volatility", volatility, batch.rows);
  envs.states = structs_of<EnvState>("states", states, batch.count);
  if (actions.size()) envs.actions = data_of("actions", actions, batch.count, 4);
  envs.observation = data_of("observation", observation, batch.count, width + kAccountInputs);
  envs.last_observation = data_of("last_observation", last_observation, batch.count, width + kAccountInputs);
  envs.outcome = data_of("outcome", outcome, batch.count, kStepOutputs);
  envs.scripted = data_of("scripted", scripted, batch.count);

  require(envs.print_start[0] == 0 && envs.print_start[batch.rows] == batch.print_count,
          "the prints' starts do not fit");
  for (int64_t i = 0; i < batch.count; ++i) {
    const EnvState& env = envs.states[i];
    require(0 <= env.start && env.start < env.stop && 0 <= env.row && env.row < env.stop && env.stop <= batch.rows,
            "an env is outside the market");
    check_account(batch, i);
  }
  for (int64_t i = 0; envs.actions && i < 4 * batch.count; ++i) {
    const int64_t choices = envs.config->quotes ? (i % 4 < 2 ? int64_t(kQuoteChoices) : 3) : (i % 4 ? 3 : 4);
    require(0 <= envs.actions[i] && envs.actions[i] < choices, "no such action");
  }

  nb::gil_scoped_release release;
  (values.shape(1) == Bar<Number>::kWidth ? step_all<Bar, Number> : step_all<Book, Number>)(batch, envs);
}

template <typename Number>
void bind_for(nb::module_& module) {
  module.def("simulate", &simulate<Number>, "ts"_a, "values"_a.noconvert(), "prints"_a, "matched"_a, "moves"_a,
             "targets"_a, "outage_ts"_a, "changes"_a, "order_table"_a, "params"_a, "accounts"_a.noconvert(),
             "orders"_a.noconvert(), "consumed"_a.noconvert(), "journal"_a.noconvert(), "journal_counts"_a.noconvert(),
             "overlap"_a, "records_orders"_a, "first_event"_a, "tick_nanos"_a, "sample_ns"_a, "next_segment_ts"_a,
             "end_is_foreseen"_a, "parked_slots"_a, "performance"_a.noconvert(), "user"_a, "threads"_a);
  module.def("book_changes", &book_changes<Number>, "values"_a.noconvert(), "changes"_a.noconvert());
  module.def("describe_events", &describe_events<Number>, "layout"_a, "values"_a.noconvert(), "inputs"_a,
             "rows"_a.noconvert());
  module.def("step_envs", &step_envs<Number>, "ts"_a, "values"_a.noconvert(), "prints"_a, "matched"_a, "outage_ts"_a,
             "params"_a, "accounts"_a.noconvert(), "orders"_a.noconvert(), "consumed"_a.noconvert(), "print_start"_a,
             "segment_start"_a, "features"_a, "signs"_a, "volatility"_a, "config"_a, "states"_a.noconvert(),
             "actions"_a, "observation"_a.noconvert(), "last_observation"_a.noconvert(), "outcome"_a.noconvert(),
             "scripted"_a.noconvert(), "performance"_a.noconvert(), "tick_nanos"_a, "sample_ns"_a);
}

}  // namespace

void leadline::sim::simulate_account(const SimBatch& batch, int64_t index, bool is_bars) {
  (is_bars ? run_one<Bar, int64_t> : run_one<Book, int64_t>)(batch, index);
}

void bind_sim(nb::module_& module) {
  bind_for<int32_t>(module);
  bind_for<int64_t>(module);
  module.attr("STRATEGY_SLOTS") = kStrategySlots;
  module.attr("CONSUMED_SLOTS") = kConsumedSlots;
  module.def("simulator_types",
             types_of<AccountParams, Account, Order, ConsumedLiquidity, TableOrder, JournalRow, Print, SimBatch>);
  module.attr("MAX_TAKERS") = kMaxTakers;
  module.def("strategy_types", types_of<Performance, UserLayout, UserAccount, OrderSlot, TakerOrder>);
  module.def("environment_types", types_of<EnvState, EnvConfig, EnvBatch>);
}

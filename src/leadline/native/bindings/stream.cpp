// The live step: a raw book in, and every horizon's probability out, in one call.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "data/feed.hpp"
#include "nn/chain.hpp"
#include "saved_state.hpp"

using namespace leadline;

namespace {

using Lists = std::pair<std::vector<double>, std::vector<int64_t>>;

class Stream {
 public:
  // `in_python(inputs, reset)` gives the term of any networks that have no chain. It may be None.
  Stream(const Feed& feed, std::vector<Chain> chains, nb::object in_python, nb::object warn_of)
      : feed(feed), chains_(chains), in_python_(in_python), warn_of_(warn_of) {
    chances_.resize(chains.at(0).outputs());
    unknown_.resize(chances_.size(), NAN);
    for (const Chain& chain : chains) {
      if (chain.inputs() != feed.width() || chain.outputs() != 2 * horizons()) {
        throw std::invalid_argument("a chain does not fit the feed or the other chains");
      }
    }
  }

  nb::object step(nb::handle ts, nb::handle bid_px, nb::handle bid_sz, nb::handle ask_px, nb::handle ask_sz,
                  nb::handle buy_volume, nb::handle sell_volume, nb::handle trade_count, nb::handle out) {
    if (feed.takes_bars()) throw Mistake("This model learned from bars. Call step_bar.");
    LevelsOf<double> book = {};
    read_side("bid_px", bid_px, "bid_sz", bid_sz, book.bid);
    read_side("ask_px", ask_px, "ask_sz", ask_sz, book.ask);
    const Traded traded = {read_number("buy_volume", buy_volume), read_number("sell_volume", sell_volume),
                           read_number("trade_count", trade_count)};
    const nb::object result = result_vector(out, horizons());
    return finish(feed.step(read_time(ts), book, traded), result);
  }

  nb::object step_bar(nb::handle ts, nb::handle open, nb::handle high, nb::handle low, nb::handle close,
                      nb::handle volume, nb::handle out) {
    if (!feed.takes_bars()) throw Mistake("This model learned from books. Call step.");
    const BarOf<double> bar = {read_number("open", open), read_number("high", high), read_number("low", low),
                               read_number("close", close), read_number("volume", volume)};
    const nb::object result = result_vector(out, horizons());
    return finish(feed.step(read_time(ts), bar), result);
  }

  nb::object p_move() const {
    const nb::object result = result_vector(nb::none(), horizons());
    write_vector(result, shown() + 1, 2);
    return result;
  }

  // Events that the feed has already turned into inputs. Each row of `terms` holds what `in_python` gave for its
  // event, and is overwritten with the probabilities.
  void catch_up(In<float, 2> inputs, In<bool, 1> reset, Out<float, 2> terms) {
    require_shape("inputs", inputs, {reset.size(), size_t(feed.width())});
    require_shape("terms", terms, {reset.size(), chances_.size()});
    nb::gil_scoped_release release;
    for (size_t i = 0; i < reset.size(); ++i) {
      std::copy_n(&terms(i, 0), chances_.size(), chances_.data());
      forecast(&inputs(i, 0), reset(i));
      std::copy_n(chances_.data(), chances_.size(), &terms(i, 0));
    }
  }

  Lists export_state() {
    SavedState state;
    visit(state);
    return {state.reals, state.wholes};
  }

  void import_state(std::vector<double> reals, std::vector<int64_t> wholes) {
    const Lists own = export_state();
    if (reals.size() != own.first.size() || wholes.size() != own.second.size()) {
      throw std::invalid_argument("the state has another size");
    }
    SavedState state(reals, wholes);
    visit(state);
  }

  Feed feed;

 private:
  int64_t horizons() const { return chances_.size() / 2; }

  const float* shown() const {
    return is_event(feed.status()) || feed.status() == Status::kUnchanged ? chances_.data() : unknown_.data();
  }

  nb::object finish(Status status, const nb::object& result) {
    if (is_event(status)) {
      try {
        start_logits(status == Status::kFirst);
      } catch (...) {
        feed.reset();  // an interrupt left the feed an event ahead of the networks
        throw;
      }
      forecast(feed.inputs(), status == Status::kFirst);
    }
    write_vector(result, shown(), 2);
    if (const int fresh = feed.audit.doubts & ~warned_) {
      warned_ |= fresh;
      warn_of_(fresh);
    }
    return result;
  }

  void start_logits(bool reset) {
    std::fill(chances_.begin(), chances_.end(), 0.f);
    if (in_python_.is_none()) return;
    const nb::object inputs = result_vector(nb::none(), feed.width());
    write_vector(inputs, feed.inputs(), 1);
    const auto term = nb::cast<In<float, 1>>(in_python_(inputs, reset));
    require_length(chances_.size(), term);
    std::copy_n(term.data(), chances_.size(), chances_.data());
  }

  // Adds the chains' terms to the logits that `chances_` holds, and makes them probabilities.
  void forecast(const float* inputs, bool reset) {
    for (Chain& chain : chains_) chain.add_term(inputs, reset, chances_.data());
    for (float& value : chances_) value = sigmoid(value);
  }

  void visit(SavedState& state) {
    feed.visit(state);
    for (float& value : chances_) state(value);
    for (Chain& chain : chains_) {
      for (const auto& stage : chain.stages) {
        for (float& value : stage->state) state(value);
      }
    }
  }

  std::vector<Chain> chains_;
  nb::object in_python_, warn_of_;
  Floats chances_, unknown_;  // [horizons, 2]
  int warned_ = 0;            // doubts
};

constexpr char kStepHelp[] = R"(Take one book, best level first, and return `p_up` for each horizon.

    p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz, buy_volume=3, trade_count=1)

A book that cannot be used gives NaN, and `status` says why.)";

}  // namespace

void bind_stream(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Mistake& mistake) {
      PyErr_SetString(nb::module_::import_("leadline").attr("LeadlineError").ptr(), mistake.what());
    }
  });
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<const Feed&, std::vector<Chain>, nb::object, nb::object>(), "feed"_a, "chains"_a,
           "in_python"_a.none(), "warn_of"_a)
      .def("step", &Stream::step, "ts"_a.none(), "bid_px"_a.none(), "bid_sz"_a.none(), "ask_px"_a.none(),
           "ask_sz"_a.none(), "buy_volume"_a.none() = 0, "sell_volume"_a.none() = 0, "trade_count"_a.none() = 0,
           "out"_a = nb::none(), kStepHelp)
      .def("step_bar", &Stream::step_bar, "ts"_a.none(), "open"_a.none(), "high"_a.none(), "low"_a.none(),
           "close"_a.none(), "volume"_a.none() = 0, "out"_a = nb::none(), "As `step`, for a bar that closed at `ts`.")
      .def_prop_ro("p_move", &Stream::p_move, "The chance of a move at each horizon, from the last call. A new array.")
      .def_ro("_feed", &Stream::feed)
      .def("_catch_up", &Stream::catch_up, "inputs"_a, "reset"_a, "terms"_a.noconvert())
      .def("_export_state", &Stream::export_state)
      .def("_import_state", &Stream::import_state);
}

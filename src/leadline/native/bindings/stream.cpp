// Bindings for live forecasts. A `Stream` takes a raw book and gives every horizon's probability in one call. A `Feed`
// stops at the model's inputs: it replays many updates, or steps beside other instruments' feeds.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#define LEADLINE_IMPORTS_NUMPY
#include "stream.hpp"

using namespace leadline;

namespace {

// A row holds a book as [4, 10] and then its three trade totals, or a bar.
constexpr size_t kBookRow = 4 * kLevels + 3, kBarRow = 5;

void init_feed(Feed* self, int width, double tick, double lot, int64_t gap_ns, int depth, double trade_rate, bool dated,
               bool has_sizes, bool widens_locked) {
  new (self) Feed(width, tick, lot, gap_ns, {depth, trade_rate, dated}, has_sizes, widens_locked);
  if (!self->has_known_width()) throw std::invalid_argument("no set of inputs has that width");
}

void require_rows(const Feed& feed, size_t count, const In<double, 2>& rows, const Out<float, 2>& inputs) {
  require_shape("rows", rows, {count, feed.takes_bars() ? kBarRow : kBookRow});
  require_shape("inputs", inputs, {count, size_t(feed.width())});
}

uint8_t step_row(Feed& feed, int64_t ts, const double* row, float* inputs) {
  if (feed.takes_bars()) {
    feed.step(ts, {row[0], row[1], row[2], row[3], row[4]});
  } else {
    LevelsOf<double> book;
    std::memcpy(&book, row, sizeof book);
    feed.step(ts, book, {row[kBookRow - 3], row[kBookRow - 2], row[kBookRow - 1]});
  }
  std::copy_n(feed.inputs(), feed.width(), inputs);
  return uint8_t(feed.status());
}

void replay(Feed& feed, In<int64_t, 1> ts, In<double, 2> rows, Out<float, 2> inputs, Out<uint8_t, 1> status) {
  require_rows(feed, ts.size(), rows, inputs);
  require_length(ts.size(), status);
  nb::gil_scoped_release release;
  const SanityCheck check = feed.check;  // it is meant for the live updates that follow
  for (size_t i = 0; i < ts.size(); ++i) status(i) = step_row(feed, ts(i), &rows(i, 0), &inputs(i, 0));
  feed.check = check;
}

void step_feeds(const std::vector<Feed*>& feeds, In<int64_t, 1> ts, In<double, 2> rows, In<bool, 1> active,
                Out<float, 2> inputs, Out<uint8_t, 1> status, Out<uint8_t, 1> warnings) {
  require_length(feeds.size(), ts, active, status, warnings);
  for (const Feed* feed : feeds) {
    if (!feed) throw std::invalid_argument("a feed is None");
    require_rows(*feed, feeds.size(), rows, inputs);
  }
  nb::gil_scoped_release release;
  for (size_t i = 0; i < feeds.size(); ++i) {
    status(i) = active(i) ? step_row(*feeds[i], ts(i), &rows(i, 0), &inputs(i, 0)) : uint8_t(kWaiting);
    warnings(i) = feeds[i]->check.warnings;
  }
}

template <typename Owner>
std::pair<std::vector<double>, std::vector<int64_t>> export_state(Owner& owner) {
  SavedState state;
  owner.visit(state);
  return {state.floats, state.ints};
}

template <typename Owner>
void import_state(Owner& owner, std::vector<double> floats, std::vector<int64_t> ints) {
  const auto current = export_state(owner);
  if (floats.size() != current.first.size() || ints.size() != current.second.size()) {
    throw std::invalid_argument("the state has another size");
  }
  SavedState state = {floats, ints, /*restoring=*/true};
  owner.visit(state);
}

// For help(). The manual reads the same text from _core.pyi, and a test holds the two together.
constexpr char kStepDoc[] = R"(Takes one update of the book, and returns the forecast.

Args:
    ts: When the update was received, in UTC nanoseconds.
    bid_px: The bid prices, best first. Levels after the tenth are ignored.
    bid_sz: The size at each bid. An absent level has size 0.
    ask_px: The ask prices, best first.
    ask_sz: The size at each ask.
    buy_volume: What aggressive buyers took since the previous call.
    sell_volume: What aggressive sellers took since the previous call.
    trade_count: How many trades printed since the previous call.
    out: A float32 or float64 vector of [horizons] to write into, so that the call allocates nothing.
    features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

Returns:
    `p_up` for each horizon, shortest first. A book that cannot be used gives NaN, and `status` says why.

Examples:
    >>> p_up = model.stream().step(ts, bid_px, bid_sz, ask_px, ask_sz, buy_volume=3, trade_count=1))";
constexpr char kStepBarDoc[] = R"(Takes one finished bar, and returns the forecast.

Args:
    ts: When the bar closed, in UTC nanoseconds.
    open: Its first price.
    high: Its highest price.
    low: Its lowest price.
    close: Its last price.
    volume: The quantity traded in it.
    out: A float32 or float64 vector of [horizons] to write into.
    features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

Returns:
    `p_up` for each horizon, as from `step`.

Examples:
    >>> p_up = leadline.load("runs/bars").stream().step_bar(ts, 4800.0, 4801.5, 4799.75, 4801.0, 1200))";

}  // namespace

void bind_stream(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::class_<Feed>(module, "Feed")
      .def("__init__", &init_feed, "width"_a, "tick"_a, "lot"_a, "gap_ns"_a, "depth"_a, "trade_rate"_a, "dated"_a,
           "has_sizes"_a = true, "widens_locked"_a = false)
      .def_prop_ro("width", &Feed::width)
      .def_prop_ro("status", [](const Feed& feed) { return int(feed.status()); })
      .def("reset", &Feed::reset)
      .def("export_state", &export_state<Feed>)
      .def("import_state", &import_state<Feed>)
      .def("replay", &replay, "ts"_a, "rows"_a, "inputs"_a.noconvert(), "status"_a.noconvert());
  module.def("step_feeds", &step_feeds, "feeds"_a, "ts"_a, "rows"_a, "active"_a, "inputs"_a.noconvert(),
             "status"_a.noconvert(), "warnings"_a.noconvert());
  nb::class_<ExtraInputs>(module, "ExtraInputs")
      .def(nb::init<std::vector<std::string>, int64_t, std::vector<int64_t>, std::vector<double>, std::vector<double>,
                    double>());
  nb::class_<ExpectedMove>(module, "ExpectedMove").def(nb::init<Floats, Floats, int64_t, bool>());
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<const Feed&, const ExtraInputs&, std::vector<Chain>, ExpectedMove, nb::object, nb::object>(),
           "feed"_a, "extra"_a, "chains"_a, "expected_move"_a, "python_outputs"_a.none(), "warn"_a)
      .def("step", &Stream::step, "ts"_a.none(), "bid_px"_a.none(), "bid_sz"_a.none(), "ask_px"_a.none(),
           "ask_sz"_a.none(), "buy_volume"_a.none() = 0, "sell_volume"_a.none() = 0, "trade_count"_a.none() = 0,
           "out"_a = nb::none(), "features"_a = nb::none(), kStepDoc)
      .def("step_bar", &Stream::step_bar, "ts"_a.none(), "open"_a.none(), "high"_a.none(), "low"_a.none(),
           "close"_a.none(), "volume"_a.none() = 0, "out"_a = nb::none(), "features"_a = nb::none(), kStepBarDoc)
      .def_prop_ro("p_move", &Stream::p_move,
                   "The probability that the mid moves, at each horizon, from the last call. It is a new array.")
      .def_prop_ro("expected_move", &Stream::expected_move,
                   "The ticks that are left to gain after the latency, at each horizon, from the last call.")
      .def_ro("_feed", &Stream::feed)
      .def("_catch_up", &Stream::catch_up, "inputs"_a, "reset"_a, "outputs"_a.noconvert())
      .def("_export_state", &export_state<Stream>)
      .def("_import_state", &import_state<Stream>);
}

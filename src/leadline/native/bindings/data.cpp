// Bindings for events, features and the synthetic market.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "data/events.hpp"
#include "data/features.hpp"
#include "data/synthetic.hpp"

using namespace leadline;

namespace {

using Builder = EventBuilder<int64_t, TradeQueue>;

const Levels* as_books(const In<int64_t, 3>& levels, size_t rows) {
  require_shape("levels", levels, {rows, 4, kLevels});
  return reinterpret_cast<const Levels*>(levels.data());
}

const BarOf<int64_t>* as_bars(const In<int64_t, 2>& bars, size_t rows) {
  require_shape("bars", bars, {rows, 5});
  return reinterpret_cast<const BarOf<int64_t>*>(bars.data());
}

nb::object add_books(Builder& builder, In<int64_t, 1> ts, In<int64_t, 3> levels, In<bool, 1> valid, In<bool, 1> breaks,
                     In<int64_t, 2> trades, bool book_precedes_trade, Out<uint8_t, 1> status,
                     Out<int64_t, 1> outage_ts) {
  const Levels* books = as_books(levels, ts.size());
  require_length(ts.size(), valid, breaks, status, outage_ts);
  require_shape("trades", trades, {trades.shape(0), 4});
  TradeQueue::Trades none, printed, assigned;
  {
    nb::gil_scoped_release release;
    for (size_t i = 0, next = 0; i < ts.size(); ++i) {
      for (printed.clear(); next < trades.shape(0) && trades(next, 0) == int64_t(i); ++next) {
        printed.push_back({ts(i), trades(next, 1), trades(next, 2), trades(next, 3)});
      }
      if (breaks(i)) builder.mark_break();
      const auto outcome =
          builder.add_book(ts(i), valid(i) ? books + i : nullptr, book_precedes_trade ? none : printed);
      if (book_precedes_trade) builder.waiting.push(ts(i), printed);  // the next book is the first to show them
      for (const auto& trade : outcome.trades) assigned.push_back({int64_t(i), trade[1], trade[2], trade[3]});
      status(i) = outcome.status;
      outage_ts(i) = outcome.outage_ts;
      // This bounds the queue through a long outage.
      if (i + 1 == ts.size() && outcome.status != kTimeBackwards) builder.expire_trades(ts(i));
    }
  }
  return nb::ndarray<nb::numpy, int64_t>(assigned.data(), {assigned.size(), 4}).cast(nb::rv_policy::copy);
}

void add_bars(Builder& builder, In<int64_t, 1> ts, In<int64_t, 2> values, In<bool, 1> valid, In<bool, 1> breaks,
              Out<uint8_t, 1> status) {
  const auto* bars = as_bars(values, ts.size());
  require_length(ts.size(), valid, breaks, status);
  for (size_t i = 0; i < ts.size(); ++i) {
    if (breaks(i)) builder.mark_break();
    status(i) = valid(i) ? builder.add_bar(ts(i), bars[i]) : kBadNumber;
  }
}

// Calls `step` for each event, and resets the features at each segment's start.
template <typename Features, typename Step>
void run(Features& features, const In<bool, 1>& reset, const Out<float, 2>& out, size_t width, Step step) {
  require_shape("out", out, {reset.size(), width});
  nb::gil_scoped_release release;
  for (size_t i = 0; i < reset.size(); ++i) {
    if (reset(i)) features.reset();
    step(i, &out(i, 0));
  }
}

void run_books(BookFeatures<int64_t>& features, In<int64_t, 1> ts, In<int64_t, 3> levels, In<double, 2> traded,
               In<bool, 1> reset, Out<float, 2> out) {
  const Levels* books = as_books(levels, ts.size());
  require_shape("traded", traded, {ts.size(), 3});
  require_length(ts.size(), reset);
  run(features, reset, out, kBookFeatures,
      [&](size_t i, float* row) { features.step(ts(i), books[i], {traded(i, 0), traded(i, 1), traded(i, 2)}, row); });
}

void run_bars(BarFeatures& features, In<int64_t, 1> ts, In<int64_t, 2> values, In<bool, 1> reset, Out<float, 2> out) {
  const auto* bars = as_bars(values, ts.size());
  require_length(ts.size(), reset);
  run(features, reset, out, kBarFeatures, [&](size_t i, float* row) { features.step(ts(i), bars[i], row); });
}

void run_levels(LevelFeatures& features, In<int64_t, 3> levels, In<bool, 1> reset, Out<float, 2> out) {
  const Levels* books = as_books(levels, reset.size());
  run(features, reset, out, kLevelFeatures, [&](size_t i, float* row) { features.step(books[i], row); });
}

void synthesize(uint64_t seed, double edge, Out<int64_t, 1> wait_ns, Out<int64_t, 3> levels, Out<int64_t, 2> prints) {
  const size_t events = wait_ns.size();
  require_shape("levels", levels, {events, 4, kLevels});
  require_shape("prints", prints, {events, 4});
  nb::gil_scoped_release release;
  SyntheticMarket market(seed, edge);
  Levels* books = reinterpret_cast<Levels*>(levels.data());
  Prints* traded = reinterpret_cast<Prints*>(prints.data());
  for (size_t i = 0; i < events; ++i) wait_ns(i) = market.step(books[i], traded[i]);
}

}  // namespace

void bind_data(nb::module_& module) {
  module.attr("STATUSES") = nb::make_tuple("waiting", "first", "new", "unchanged", "one_sided", "levels_out_of_order",
                                           "crossed", "inconsistent_bar", "bad_number", "time_backwards");
  nb::class_<Builder>(module, "EventBuilder")
      .def(nb::init<int64_t>(), "gap_ns"_a)
      .def_rw("gap_ns", &Builder::gap_ns)
      .def_rw("last_ts", &Builder::last_ts)
      .def_rw("last_event_ts", &Builder::last_event_ts)
      .def_rw("outage_ts", &Builder::outage_ts)
      .def_prop_ro("num_waiting", [](const Builder& self) { return self.waiting.trades.size(); })
      .def_prop_rw(
          "waiting", [](const Builder& self) { return self.waiting.trades; },
          [](Builder& self, TradeQueue::Trades trades) { self.waiting.trades = trades; })
      .def("set_last_book", [](Builder& self, In<int64_t, 3> levels) { self.last_book = *as_books(levels, 1); })
      .def("mark_break", &Builder::mark_break)
      .def("add_books", &add_books, "ts"_a, "levels"_a, "valid"_a, "breaks"_a, "trades"_a, "book_precedes_trade"_a,
           "status"_a.noconvert(), "outage_ts"_a.noconvert())
      .def("add_bars", &add_bars, "ts"_a, "bars"_a, "valid"_a, "breaks"_a, "status"_a.noconvert());
  nb::class_<BookFeatures<int64_t>>(module, "BookFeatures")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_books, "ts"_a, "levels"_a, "traded"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<LevelFeatures>(module, "LevelFeatures")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_levels, "levels"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<BarFeatures>(module, "BarFeatures")
      .def(nb::init<>())
      .def("run", &run_bars, "ts"_a, "bars"_a, "reset"_a, "out"_a.noconvert());
  module.def("synthesize", &synthesize, "seed"_a, "edge"_a, "wait_ns"_a.noconvert(), "levels"_a.noconvert(),
             "prints"_a.noconvert());
}

// Bindings for data/: numbers from text, books from records, events, features and the synthetic market.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "data/best_quotes.hpp"
#include "data/events.hpp"
#include "data/features.hpp"
#include "data/fixed_point.hpp"
#include "data/order_book.hpp"
#include "data/synthetic.hpp"

using namespace leadline;

namespace {

int64_t parse_decimals(In<int32_t, 1> offsets, In<uint8_t, 1> text, int decimals, char point, Out<int64_t, 1> out) {
  require_shape("offsets", offsets, {out.size() + 1});
  nb::gil_scoped_release release;
  const char* characters = reinterpret_cast<const char*>(text.data());
  for (size_t i = 0; i < out.size(); ++i) {
    const int32_t start = offsets(i), stop = offsets(i + 1);
    if (start < 0 || stop < start || size_t(stop) > text.size()) {
      throw std::invalid_argument("offsets: outside the text");
    }
    if (!parse_decimal({characters + start, size_t(stop - start)}, decimals, point, out(i))) return i;
  }
  return -1;
}

// Checks that `out` has a book for each record that `emit` marks.
Levels* emitted_books(const In<bool, 1>& emit, Out<int64_t, 3>& out) {
  require_shape("out", out, {size_t(std::count(emit.data(), emit.data() + emit.size(), true)), 4, kLevels});
  return reinterpret_cast<Levels*>(out.data());
}

// Returns the trades' matches, and writes how many each record has.
nb::object replay_orders(OrderBook& book, In<int64_t, 1> ts, In<uint8_t, 1> action, In<uint8_t, 1> side,
                         In<int64_t, 1> price, In<int64_t, 1> size, In<int64_t, 1> order_id, In<uint8_t, 1> flags,
                         In<bool, 1> wipe, In<bool, 1> emit, Out<int64_t, 3> out, Out<int64_t, 1> match_counts,
                         Out<int64_t, 3> order_counts) {
  require_length(emit.size(), ts, action, side, price, size, order_id, flags, wipe, match_counts);
  Levels* next = emitted_books(emit, out);
  int64_t* counts = order_counts.is_valid() ? order_counts.data() : nullptr;
  if (counts) require_shape("order_counts", order_counts, {out.shape(0), kLevels, 2});
  book.matches.clear();
  {
    nb::gil_scoped_release release;
    for (size_t i = 0, trade = 0; i < emit.size(); ++i) {
      const size_t before = book.matches.size();
      if (wipe(i)) book.clear();
      book.apply({ts(i), action(i), side(i), price(i), size(i), order_id(i), flags(i)});
      if (action(i) == 'T') trade = i;
      match_counts(i) = 0, match_counts(trade) += int64_t(book.matches.size()) - int64_t(before);
      if (emit(i)) book.finish_update(*next++);
      if (emit(i) && counts) book.write_order_counts(std::exchange(counts, counts + 2 * kLevels));
    }
  }
  return copy_of(book.matches);
}

// `change` is the size that each message adds to its order, or takes from it.
void replay_times(OrderTimes& orders, In<int64_t, 1> ts, In<int64_t, 1> order_id, In<int64_t, 1> change,
                  Out<int64_t, 1> priority_ts) {
  require_length(ts.size(), order_id, change, priority_ts);
  nb::gil_scoped_release release;
  for (size_t i = 0; i < ts.size(); ++i) {
    if (change(i) > 0) orders.add(order_id(i), ts(i), change(i));
    priority_ts(i) = change(i) < 0 ? orders.reduce(order_id(i), -change(i)) : kAheadOfAll;
  }
}

void merge_quotes(BestQuotes& quotes, In<int64_t, 1> sequence, In<bool, 1> is_quote, In<bool, 1> breaks,
                  Out<int64_t, 3> levels, Out<bool, 1> is_fresh) {
  require_shape("levels", levels, {sequence.size(), 4, kLevels});
  require_length(sequence.size(), is_quote, breaks, is_fresh);
  Levels* books = reinterpret_cast<Levels*>(levels.data());
  nb::gil_scoped_release release;
  for (size_t i = 0; i < sequence.size(); ++i) {
    if (!is_quote(i)) quotes.add_depth(sequence(i), breaks(i), books[i]);
    is_fresh(i) = !is_quote(i) || quotes.add_quote(sequence(i), books[i]);
  }
}

void place_trades(In<int64_t, 1> ts, In<int64_t, 3> levels, In<int64_t, 1> event, In<int64_t, 1> price,
                  In<int64_t, 1> size, In<int8_t, 1> side, Out<int64_t, 1> lead_ns) {
  require_shape("levels", levels, {ts.size(), 4, kLevels});
  require_length(event.size(), price, size, side, lead_ns);
  nb::gil_scoped_release release;
  TradePlacer placer(ts.data(), reinterpret_cast<const Levels*>(levels.data()), ts.size());
  for (size_t i = 0; i < event.size(); ++i) {
    if (size_t(event(i)) >= ts.size()) throw std::invalid_argument("event: out of range");
    const int64_t now = ts(event(i)),
                  shown = placer.showing_event(event(i), now - lead_ns(i), side(i), price(i), size(i));
    if (shown < event(i)) lead_ns(i) = now - ts(shown) + 1;
  }
}

void replay_levels(LevelBook& book, In<int8_t, 1> side, In<int64_t, 1> price, In<int64_t, 1> size, In<bool, 1> wipe,
                   In<bool, 1> emit, Out<int64_t, 3> out) {
  require_length(emit.size(), side, price, size, wipe);
  Levels* next = emitted_books(emit, out);
  nb::gil_scoped_release release;
  for (size_t i = 0; i < emit.size(); ++i) {
    if (wipe(i)) book.clear();
    if (side(i) != 0) book.set(side(i) < 0, price(i), size(i));
    if (emit(i)) book.finish_update(*next++);
  }
}

void unpack(In<uint8_t, 2> records, size_t offset, size_t depth, int64_t size_unit, Out<int64_t, 3> out) {
  require_shape("out", out, {records.shape(0), 4, kLevels});
  if (depth > kLevels || offset > records.shape(1) || offset + 32 * depth > records.shape(1)) {
    throw std::invalid_argument("records: too short for these levels");
  }
  if (size_unit < 1 || size_unit > INT64_MAX / UINT32_MAX) throw std::invalid_argument("size_unit: out of range");
  nb::gil_scoped_release release;
  Levels* books = reinterpret_cast<Levels*>(out.data());
  for (size_t i = 0; i < records.shape(0); ++i) unpack_levels(&records(i, offset), depth, size_unit, books[i]);
}

void measure(In<int64_t, 2> values, Out<uint64_t, 1> divisor, Out<uint64_t, 1> largest) {
  require_length(values.shape(1), divisor, largest);
  nb::gil_scoped_release release;
  measure_columns(values.data(), values.shape(0), values.shape(1), divisor.data(), largest.data());
}

template <typename Number>
void divide(In<int64_t, 2> values, In<uint64_t, 1> unit, Out<Number, 2> out) {
  require_length(values.shape(1), unit);
  require_shape("out", out, {values.shape(0), values.shape(1)});
  nb::gil_scoped_release release;
  if (!divide_columns(values.data(), values.shape(0), values.shape(1), unit.data(), out.data())) {
    throw std::invalid_argument("values: not multiples of the units");
  }
}

using Builder = EventBuilder<int64_t, TradeQueue>;

const Levels* as_books(const In<int64_t, 3>& levels, size_t rows) {
  require_shape("levels", levels, {rows, 4, kLevels});
  return reinterpret_cast<const Levels*>(levels.data());
}

const BarOf<int64_t>* as_bars(const In<int64_t, 2>& bars, size_t rows) {
  require_shape("bars", bars, {rows, 5});
  return reinterpret_cast<const BarOf<int64_t>*>(bars.data());
}

nb::object add_books(Builder& builder, In<int64_t, 1> ts, Out<int64_t, 3> levels, In<bool, 1> valid, In<bool, 1> breaks,
                     In<int64_t, 2> trades, bool book_precedes_trade, Out<uint8_t, 1> status,
                     Out<int64_t, 1> outage_ts) {
  require_shape("levels", levels, {ts.size(), 4, kLevels});
  Levels* books = reinterpret_cast<Levels*>(levels.data());
  require_length(ts.size(), valid, breaks, status, outage_ts);
  require_shape("trades", trades, {trades.shape(0), 7});
  TradeQueue::Trades none, printed;
  std::vector<std::array<int64_t, 7>> assigned;
  {
    nb::gil_scoped_release release;
    for (size_t i = 0, next = 0; i < ts.size(); ++i) {
      for (printed.clear(); next < trades.shape(0) && trades(next, 0) == int64_t(i); ++next) {
        printed.push_back({ts(i) - trades(next, 4), trades(next, 1), trades(next, 2), trades(next, 3), trades(next, 5),
                           trades(next, 6)});
      }
      if (breaks(i)) builder.mark_break();
      const auto outcome =
          builder.add_book(ts(i), valid(i) ? books + i : nullptr, book_precedes_trade ? none : printed);
      if (book_precedes_trade) builder.waiting.push(ts(i), printed);  // the next book is the first to show them
      for (const auto& trade : outcome.trades) {
        assigned.push_back({int64_t(i), trade[1], trade[2], trade[3], ts(i) - trade[0], trade[4], trade[5]});
      }
      status(i) = outcome.status;
      outage_ts(i) = outcome.outage_ts;
      // This bounds the queue through a long outage.
      if (i + 1 == ts.size() && outcome.status != kTimeBackwards) builder.expire_trades(ts(i));
    }
  }
  return copy_of(assigned);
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

// Calls `step` for each event, and resets the features at each segment's start. They take `width` of `out`'s columns,
// the first or the last.
template <typename Features, typename Step>
void run(Features& features, const In<bool, 1>& reset, const Out<float, 2>& out, size_t width, Step step,
         bool go_last = false) {
  require_shape("out", out, {reset.size(), std::max(width, out.shape(1))});
  nb::gil_scoped_release release;
  for (size_t i = 0; i < reset.size(); ++i) {
    if (reset(i)) features.reset();
    step(i, &out(i, go_last ? out.shape(1) - width : 0));
  }
}

template <typename Number>
void run_books(BookFeatures<int64_t>& features, In<int64_t, 1> ts, In<Number, 3> levels, In<double, 2> traded,
               In<bool, 1> reset, Out<float, 2> out) {
  require_shape("levels", levels, {ts.size(), 4, kLevels});
  require_shape("traded", traded, {ts.size(), 3});
  require_length(ts.size(), reset);
  run(features, reset, out, kBookFeatures, [&](size_t i, float* row) {
    Levels book;
    const Number* cells = &levels(i, 0, 0);
    for (int64_t* column : {book.bid.price, book.bid.size, book.ask.price, book.ask.size}) {
      std::copy_n(std::exchange(cells, cells + kLevels), kLevels, column);
    }
    features.step(ts(i), book, {traded(i, 0), traded(i, 1), traded(i, 2)}, row);
  });
}

void run_bars(BarFeatures& features, In<int64_t, 1> ts, In<int64_t, 2> values, In<bool, 1> reset, Out<float, 2> out) {
  const auto* bars = as_bars(values, ts.size());
  require_length(ts.size(), reset);
  run(features, reset, out, kBarFeatures, [&](size_t i, float* row) { features.step(ts(i), bars[i], row); });
}

void run_mids(MidFeatures& features, In<double, 1> mids, In<bool, 1> reset, Out<float, 2> out) {
  require_length(mids.size(), reset);
  run(features, reset, out, features.width(), [&](size_t i, float* row) { features.step(mids(i), row); }, true);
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
  module.def("parse_decimals", &parse_decimals, "offsets"_a, "text"_a, "decimals"_a, "point"_a, "out"_a.noconvert());
  module.def("unpack_levels", &unpack, "records"_a, "offset"_a, "depth"_a, "size_unit"_a, "out"_a.noconvert());
  module.def("measure_columns", &measure, "values"_a, "divisor"_a.noconvert(), "largest"_a.noconvert());
  module.def("divide_columns", &divide<int32_t>, "values"_a, "unit"_a, "out"_a.noconvert());
  module.def("divide_columns", &divide<int64_t>, "values"_a, "unit"_a, "out"_a.noconvert());
  nb::class_<OrderBook>(module, "OrderBook")
      .def(nb::init<>())
      .def_ro("unknown_orders", &OrderBook::unknown_orders)
      .def("replay", &replay_orders, "ts"_a, "action"_a, "side"_a, "price"_a, "size"_a, "order_id"_a, "flags"_a,
           "wipe"_a, "emit"_a, "out"_a.noconvert(), "match_counts"_a.noconvert(),
           "order_counts"_a.noconvert().none() = nb::none());
  module.def("place_trades", &place_trades, "ts"_a, "levels"_a, "event"_a, "price"_a, "size"_a, "side"_a,
             "lead_ns"_a.noconvert());
  nb::class_<OrderTimes>(module, "OrderTimes")
      .def(nb::init<>())
      .def("replay", &replay_times, "ts"_a, "order_id"_a, "change"_a, "priority_ts"_a.noconvert());
  nb::class_<BestQuotes>(module, "BestQuotes")
      .def(nb::init<>())
      .def_ro("holes", &BestQuotes::holes)
      .def("merge", &merge_quotes, "sequence"_a, "is_quote"_a, "breaks"_a, "levels"_a.noconvert(),
           "is_fresh"_a.noconvert());
  nb::class_<LevelBook>(module, "LevelBook")
      .def(nb::init<>())
      .def_ro("evicted", &LevelBook::evicted)
      .def("replay", &replay_levels, "side"_a, "price"_a, "size"_a, "wipe"_a, "emit"_a, "out"_a.noconvert());
  module.attr("STATUSES") = nb::make_tuple("waiting", "first", "new", "unchanged", "one_sided", "levels_out_of_order",
                                           "crossed", "inconsistent_bar", "bad_number", "time_backwards", "locked");
  nb::class_<Builder>(module, "EventBuilder")
      .def(nb::init<int64_t>(), "gap_ns"_a)
      .def_rw("gap_ns", &Builder::gap_ns)
      .def_rw("last_ts", &Builder::last_ts)
      .def_rw("last_event_ts", &Builder::last_event_ts)
      .def_rw("outage_ts", &Builder::outage_ts)
      .def_rw("widen_locked_by", &Builder::widen_locked_by)
      .def_rw("keeps_repeats", &Builder::keeps_repeats)
      .def_rw("keeps_all", &Builder::keeps_all)
      .def_prop_ro("num_waiting", [](const Builder& self) { return self.waiting.trades.size(); })
      .def_prop_rw(
          "waiting", [](const Builder& self) { return self.waiting.trades; },
          [](Builder& self, TradeQueue::Trades trades) { self.waiting.trades = trades; })
      .def("set_last_book", [](Builder& self, In<int64_t, 3> levels) { self.last_book = *as_books(levels, 1); })
      .def("mark_break", &Builder::mark_break)
      .def("add_books", &add_books, "ts"_a, "levels"_a.noconvert(), "valid"_a, "breaks"_a, "trades"_a,
           "book_precedes_trade"_a, "status"_a.noconvert(), "outage_ts"_a.noconvert())
      .def("add_bars", &add_bars, "ts"_a, "bars"_a, "valid"_a, "breaks"_a, "status"_a.noconvert());
  nb::class_<BookFeatures<int64_t>>(module, "BookFeatures")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_books<int64_t>, "ts"_a, "levels"_a, "traded"_a, "reset"_a, "out"_a.noconvert())
      .def("run", &run_books<int32_t>, "ts"_a, "levels"_a, "traded"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<MidFeatures>(module, "MidFeatures")
      .def(nb::init<bool, double>(), "is_book"_a, "ticks_per_unit"_a)
      .def("run", &run_mids, "mids"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<LevelFeatures>(module, "LevelFeatures")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_levels, "levels"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<BarFeatures>(module, "BarFeatures")
      .def(nb::init<>())
      .def("run", &run_bars, "ts"_a, "bars"_a, "reset"_a, "out"_a.noconvert());
  module.def("synthesize", &synthesize, "seed"_a, "edge"_a, "wait_ns"_a.noconvert(), "levels"_a.noconvert(),
             "prints"_a.noconvert());
}

#include "arrays.hpp"
#include "decimal.hpp"
#include "features.hpp"
#include "order_book.hpp"
#include "synthetic.hpp"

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

void replay(OrderBook& book, In<uint8_t, 1> action, In<uint8_t, 1> side, In<int64_t, 1> price, In<int64_t, 1> size,
            In<int64_t, 1> order_id, In<uint8_t, 1> flags, In<bool, 1> wipe, In<bool, 1> emit, Out<int64_t, 3> out) {
  const size_t records = action.size();
  for (const auto* column : {&side, &flags}) require_shape("records", *column, {records});
  for (const auto* column : {&price, &size, &order_id}) require_shape("records", *column, {records});
  for (const auto* column : {&wipe, &emit}) require_shape("records", *column, {records});
  require_shape("out", out, {size_t(std::count(emit.data(), emit.data() + records, true)), 4, kLevels});
  nb::gil_scoped_release release;
  Levels* next = reinterpret_cast<Levels*>(out.data());
  for (size_t i = 0; i < records; ++i) {
    if (wipe(i)) book.clear();
    book.apply(action(i), side(i), price(i), size(i), order_id(i), flags(i));
    if (emit(i)) book.write(*next++);
  }
}

void run_features(FeatureState& state, In<int64_t, 1> ts, In<int64_t, 3> levels, In<double, 2> traded,
                  In<bool, 1> reset, Out<float, 2> out) {
  const size_t events = ts.size();
  require_shape("levels", levels, {events, 4, kLevels});
  require_shape("traded", traded, {events, 3});
  require_shape("reset", reset, {events});
  require_shape("out", out, {events, kFeatures});
  nb::gil_scoped_release release;
  const Levels* books = reinterpret_cast<const Levels*>(levels.data());
  for (size_t i = 0; i < events; ++i) {
    if (reset(i)) state.reset();
    state.step(ts(i), books[i], {traded(i, 0), traded(i, 1), traded(i, 2)}, &out(i, 0));
  }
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
  module.def("synthesize", &synthesize, "seed"_a, "edge"_a, "wait_ns"_a.noconvert(), "levels"_a.noconvert(),
             "prints"_a.noconvert());
  nb::class_<OrderBook>(module, "OrderBook")
      .def(nb::init<>())
      .def_prop_ro("unknown_orders", &OrderBook::unknown_orders)
      .def("replay", &replay, "action"_a, "side"_a, "price"_a, "size"_a, "order_id"_a, "flags"_a, "wipe"_a, "emit"_a,
           "out"_a.noconvert());
  nb::class_<FeatureState>(module, "FeatureState")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_features, "ts"_a, "levels"_a, "traded"_a, "reset"_a, "out"_a.noconvert());
}

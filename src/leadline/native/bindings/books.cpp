// Bindings for reading: numbers from text, books from records, and columns in ticks and lots.
#include "data/books.hpp"

#include "arrays.hpp"
#include "data/fixed_point.hpp"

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

void replay_orders(OrderBook& book, In<uint8_t, 1> action, In<uint8_t, 1> side, In<int64_t, 1> price,
                   In<int64_t, 1> size, In<int64_t, 1> order_id, In<uint8_t, 1> flags, In<bool, 1> wipe,
                   In<bool, 1> emit, Out<int64_t, 3> out) {
  require_length(emit.size(), action, side, price, size, order_id, flags, wipe);
  Levels* next = emitted_books(emit, out);
  nb::gil_scoped_release release;
  for (size_t i = 0; i < emit.size(); ++i) {
    if (wipe(i)) book.clear();
    book.apply(action(i), side(i), price(i), size(i), order_id(i), flags(i));
    if (emit(i)) book.write(*next++);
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

void divide(In<int64_t, 2> values, In<uint64_t, 1> unit, Out<int64_t, 2> out) {
  require_length(values.shape(1), unit);
  require_shape("out", out, {values.shape(0), values.shape(1)});
  if (std::count(unit.data(), unit.data() + unit.size(), 0u)) throw std::invalid_argument("unit: holds a zero");
  nb::gil_scoped_release release;
  divide_columns(values.data(), values.shape(0), values.shape(1), unit.data(), out.data());
}

}  // namespace

void bind_books(nb::module_& module) {
  module.def("parse_decimals", &parse_decimals, "offsets"_a, "text"_a, "decimals"_a, "point"_a, "out"_a.noconvert());
  module.def("unpack_levels", &unpack, "records"_a, "offset"_a, "depth"_a, "size_unit"_a, "out"_a.noconvert());
  module.def("measure_columns", &measure, "values"_a, "divisor"_a.noconvert(), "largest"_a.noconvert());
  module.def("divide_columns", &divide, "values"_a, "unit"_a, "out"_a.noconvert());
  nb::class_<OrderBook>(module, "OrderBook")
      .def(nb::init<>())
      .def_prop_ro("unknown_orders", &OrderBook::unknown_orders)
      .def("replay", &replay_orders, "action"_a, "side"_a, "price"_a, "size"_a, "order_id"_a, "flags"_a, "wipe"_a,
           "emit"_a, "out"_a.noconvert());
  nb::class_<LevelBook>(module, "LevelBook")
      .def(nb::init<>())
      .def_prop_ro("evicted", &LevelBook::evicted)
      .def("replay", &replay_levels, "side"_a, "price"_a, "size"_a, "wipe"_a, "emit"_a, "out"_a.noconvert());
}

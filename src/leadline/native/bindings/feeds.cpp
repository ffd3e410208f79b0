// Bindings for recorded feeds: splitting their lines, and following their update ids.
#include "arrays.hpp"
#include "data/json_lines.hpp"
#include "data/sequencer.hpp"

using namespace leadline;

namespace {

template <typename T>
nb::object as_array(const T* data, size_t size) {
  return nb::ndarray<nb::numpy, const T>(data, {size}).cast(nb::rv_policy::copy);
}

nb::tuple split_json_lines(nb::bytes text, nb::bytes mark) {
  const std::string_view view(text.c_str(), text.size()), skipped(mark.c_str(), mark.size());
  if (view.empty() || view.back() != '\n' || view.size() > INT32_MAX) {
    throw std::invalid_argument("text: must end with a line feed, within 2 GiB");
  }
  JsonLines split = [&] {
    nb::gil_scoped_release release;
    return JsonLines(view, skipped);
  }();
  nb::list shapes;
  for (const std::string& shape : split.shapes) shapes.append(nb::bytes(shape.data(), shape.size()));
  return nb::make_tuple(shapes, copy_of(split.lines), copy_of(split.values),
                        as_array(split.offsets.data(), split.offsets.size()),
                        nb::bytes(split.numbers.data(), split.numbers.size()));
}

nb::object process(Sequencer& sequencer, In<int64_t, 2> headers) {
  require_shape("headers", headers, {headers.shape(0), sizeof(MessageHeader) / sizeof(int64_t)});
  const auto* messages = reinterpret_cast<const MessageHeader*>(headers.data());
  sequencer.applied.clear();
  for (size_t i = 0; i < headers.shape(0); ++i) sequencer.process(messages[i]);
  return copy_of(sequencer.applied);
}

int64_t forget_rows(Sequencer& sequencer, int64_t rows) {
  const int64_t first = sequencer.buffered.empty() ? rows : sequencer.buffered.front().start;
  for (MessageHeader& diff : sequencer.buffered) diff.start -= first, diff.stop -= first;
  return first;
}

nb::tuple take_counts(Sequencer& self) {
  return nb::make_tuple(std::exchange(self.trade_without_book, 0), std::exchange(self.stale_message, 0),
                        std::exchange(self.awaiting_snapshot, 0), std::exchange(self.sequence_gaps, 0));
}

}  // namespace

void bind_feeds(nb::module_& module) {
  module.def("split_json_lines", &split_json_lines, "text"_a, "mark"_a);
  module.attr("NO_SHAPE") = JsonLines::kNoShape;
  module.attr("SKIPPED_LINE") = JsonLines::kSkipped;
  nb::class_<Sequencer>(module, "Sequencer")
      .def(nb::init<>())
      .def("take_counts", &take_counts)
      .def_prop_ro("num_buffered", [](const Sequencer& self) { return self.buffered.size(); })
      .def("process", &process, "headers"_a)
      .def("forget_rows", &forget_rows, "rows"_a);
}

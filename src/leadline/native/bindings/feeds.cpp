// Bindings for feeds in bulk: one through many updates, and many through one update each.
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "data/feed.hpp"

using namespace leadline;

namespace {

// A row holds a book as [4, 10] and then its three trade figures, or a bar.
constexpr size_t kBookRow = 4 * kLevels + 3, kBarRow = 5;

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
  const Audit audit = feed.audit;  // which is for the live updates that follow
  for (size_t i = 0; i < ts.size(); ++i) status(i) = step_row(feed, ts(i), &rows(i, 0), &inputs(i, 0));
  feed.audit = audit;
}

void step_feeds(const std::vector<Feed*>& feeds, In<int64_t, 1> ts, In<double, 2> rows, In<bool, 1> active,
                Out<float, 2> inputs, Out<uint8_t, 1> status, Out<uint8_t, 1> doubts) {
  require_length(feeds.size(), ts, active, status, doubts);
  for (const Feed* feed : feeds) {
    if (!feed) throw std::invalid_argument("a feed is None");
    require_rows(*feed, feeds.size(), rows, inputs);
  }
  nb::gil_scoped_release release;
  for (size_t i = 0; i < feeds.size(); ++i) {
    status(i) = active(i) ? step_row(*feeds[i], ts(i), &rows(i, 0), &inputs(i, 0)) : uint8_t(Status::kWaiting);
    doubts(i) = feeds[i]->audit.doubts;
  }
}

}  // namespace

void bind_feeds(nb::module_& module) {
  nb::class_<Feed>(module, "Feed")
      .def("__init__",
           [](Feed* self, int width, double tick, double lot, int64_t gap_ns, int depth, double trading, bool dated) {
             if (width != kBarFeatures && width != kFeatures && width != kFeatures + kLevelInputs) {
               throw std::invalid_argument("no set of inputs has that width");
             }
             new (self) Feed(width, tick, lot, gap_ns, Audit(depth, trading, dated));
           })
      .def_prop_ro("width", &Feed::width)
      .def_prop_ro("status", [](const Feed& feed) { return int(feed.status()); })
      .def("reset", &Feed::reset)
      .def("replay", &replay, "ts"_a, "rows"_a, "inputs"_a.noconvert(), "status"_a.noconvert());
  module.def("step_feeds", &step_feeds, "feeds"_a, "ts"_a, "rows"_a, "active"_a, "inputs"_a.noconvert(),
             "status"_a.noconvert(), "doubts"_a.noconvert());
}

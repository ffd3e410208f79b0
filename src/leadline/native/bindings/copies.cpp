// Many copies in one call, so that Python's threads need not take turns at the interpreter for each.
#include <cstring>
#include <vector>

#include "arrays.hpp"
#include "simd.hpp"

namespace {

constexpr int64_t kPieceBytes = 1 << 20;

struct Run {
  int64_t from, to, bytes;
};

void copy_runs(In<uint8_t, 1> source, Out<uint8_t, 1> target, In<int64_t, 2> runs, int64_t threads) {
  require_shape("runs", runs, {runs.shape(0), 3});
  std::vector<Run> pieces;
  int64_t total = 0;
  for (size_t i = 0; i < runs.shape(0); ++i) {
    const Run run = {runs(i, 0), runs(i, 1), runs(i, 2)};
    if (run.from < 0 || run.to < 0 || run.bytes < 0 || run.bytes > int64_t(source.size()) - run.from ||
        run.bytes > int64_t(target.size()) - run.to) {
      throw std::invalid_argument("a run lies outside its array");
    }
    for (int64_t done = 0; done < run.bytes; done += kPieceBytes) {
      pieces.push_back({run.from + done, run.to + done, std::min(run.bytes - done, kPieceBytes)});
    }
    total += run.bytes;
  }
  nb::gil_scoped_release release;
  leadline::for_each_lane(int64_t(pieces.size()), std::min(threads, total / (4 * kPieceBytes)), [&](int64_t i) {
    std::memcpy(target.data() + pieces[i].to, source.data() + pieces[i].from, pieces[i].bytes);
  });
}

}  // namespace

void bind_copies(nb::module_& module) {
  module.def("copy_runs", &copy_runs, "source"_a, "target"_a.noconvert(), "runs"_a, "threads"_a);
}

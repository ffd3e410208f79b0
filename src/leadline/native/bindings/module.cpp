// The extension's entry point, and what it does for runtime/.
#include <cstring>
#include <vector>

#include "arrays.hpp"
#include "simd.hpp"

namespace {

constexpr int64_t kChunkBytes = 1 << 20;

struct Range {
  int64_t from, to, bytes;
};

// Many copies in one call, so that Python's threads need not take the GIL for each.
void copy_ranges(In<uint8_t, 1> source, Out<uint8_t, 1> target, In<int64_t, 2> ranges, int64_t threads) {
  require_shape("ranges", ranges, {ranges.shape(0), 3});
  std::vector<Range> chunks;
  int64_t total = 0;
  for (size_t i = 0; i < ranges.shape(0); ++i) {
    const Range range = {ranges(i, 0), ranges(i, 1), ranges(i, 2)};
    if (range.from < 0 || range.to < 0 || range.bytes < 0 || range.bytes > int64_t(source.size()) - range.from ||
        range.bytes > int64_t(target.size()) - range.to) {
      throw std::invalid_argument("a range lies outside its array");
    }
    for (int64_t offset = 0; offset < range.bytes; offset += kChunkBytes) {
      chunks.push_back({range.from + offset, range.to + offset, std::min(range.bytes - offset, kChunkBytes)});
    }
    total += range.bytes;
  }
  nb::gil_scoped_release release;
  leadline::parallel_for(int64_t(chunks.size()), std::min(threads, total / (4 * kChunkBytes)), [&](int64_t i) {
    std::memcpy(target.data() + chunks[i].to, source.data() + chunks[i].from, chunks[i].bytes);
  });
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a host program may still hold a stream when Python exits
  module.def("instruction_set", &leadline::instruction_set);
  module.def("copy_ranges", &copy_ranges, "source"_a, "target"_a.noconvert(), "ranges"_a, "threads"_a);
  bind_data(module);
  bind_feeds(module);
  bind_nn(module);
  bind_plasticity(module);
  bind_sim(module);
  bind_stages(module);
  bind_stream(module);
  bind_paper(module);
}

// The visible book and the bar: what every reader produces and the features consume.
#pragma once

#include <cstdint>

namespace leadline {

constexpr int kLevels = 10;
constexpr int64_t kUndefined = INT64_MAX;  // a missing number; also Databento's undefined price

// Best level first. An absent level has price 0 and size 0. Files give whole numbers, and live feeds doubles.
template <typename Number>
struct SideOf {
  Number price[kLevels], size[kLevels];
};

// One row of an [events, 4, 10] array.
template <typename Number>
struct LevelsOf {
  SideOf<Number> bid, ask;

  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(bid.price, bid.size, ask.price, ask.size);
  }
};

template <typename Number>
struct BarOf {
  Number open, high, low, close, volume;
};

using Side = SideOf<int64_t>;
using Levels = LevelsOf<int64_t>;
static_assert(sizeof(Levels) == 4 * kLevels * sizeof(int64_t));

}  // namespace leadline

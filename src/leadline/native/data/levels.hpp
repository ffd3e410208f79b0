// The visible book: what every reader produces and the features consume.
#pragma once

#include <cstdint>

namespace leadline {

constexpr int kLevels = 10;
constexpr int64_t kUndefined = INT64_MAX;  // a missing number; also Databento's undefined price

// Best level first. An absent level has price 0 and size 0. Files give whole numbers, and live feeds doubles.
template <typename Number>
struct SideOf {
  Number price[kLevels];
  Number size[kLevels];
};

// One row of an [events, 4, 10] array.
template <typename Number>
struct LevelsOf {
  SideOf<Number> bid;
  SideOf<Number> ask;
};

using Side = SideOf<int64_t>;
using Levels = LevelsOf<int64_t>;
static_assert(sizeof(Levels) == 4 * kLevels * sizeof(int64_t));

}  // namespace leadline

// The visible book: what every reader produces and the features consume.
#pragma once

#include <cstdint>

namespace leadline {

constexpr int kLevels = 10;
constexpr int64_t kUndefined = INT64_MAX;  // a missing number; also Databento's undefined price

// Best level first. An absent level has price 0 and size 0.
struct Side {
  int64_t price[kLevels];
  int64_t size[kLevels];
};

// One row of an [events, 4, 10] array.
struct Levels {
  Side bid;
  Side ask;
};
static_assert(sizeof(Levels) == 4 * kLevels * sizeof(int64_t));

}  // namespace leadline

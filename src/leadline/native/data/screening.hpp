// Passes over finished books: is each one sound, did it change, and which grid do its numbers lie on.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>

#include "levels.hpp"

namespace leadline {

// data/events.py names these in the same order.
enum Verdict : uint8_t { kChanged, kUnchanged, kOneSided, kOutOfOrder, kCrossed };

template <typename Number>
bool is_empty(const SideOf<Number>& side) {
  return std::all_of(side.size, side.size + kLevels, [](Number size) { return size == 0; });
}

// No holes, and prices that move away from the touch: down for bids, up for asks.
template <typename Number>
bool is_ordered(const SideOf<Number>& side, bool is_ask) {
  for (int i = 1; i < kLevels; ++i) {
    const bool outward = is_ask ? side.price[i] > side.price[i - 1] : side.price[i] < side.price[i - 1];
    if (side.size[i] != 0 && (side.size[i - 1] == 0 || !outward)) return false;
  }
  return true;
}

template <typename Number>
Verdict judge(const LevelsOf<Number>& book, const LevelsOf<Number>& last_sound) {
  if (is_empty(book.bid) || is_empty(book.ask)) return kOneSided;
  if (!is_ordered(book.bid, false) || !is_ordered(book.ask, true)) return kOutOfOrder;
  if (book.bid.price[0] >= book.ask.price[0]) return kCrossed;
  return std::memcmp(&book, &last_sound, sizeof book) ? kChanged : kUnchanged;
}

// Databento's levels: two int64 prices, two uint32 sizes and eight more bytes each, at any alignment.
inline void unpack_levels(const uint8_t* packed, int depth, int64_t size_unit, Levels& out) {
  out = {};
  for (int i = 0; i < depth; ++i, packed += 32) {
    int64_t prices[2];
    uint32_t sizes[2];
    std::memcpy(prices, packed, sizeof prices);
    std::memcpy(sizes, packed + sizeof prices, sizeof sizes);
    for (const int is_ask : {0, 1}) {
      if (prices[is_ask] == kUndefined || sizes[is_ask] == 0) continue;
      Side& side = is_ask ? out.ask : out.bid;
      side.price[i] = prices[is_ask];
      side.size[i] = sizes[is_ask] * size_unit;
    }
  }
}

inline uint64_t magnitude(int64_t value) { return value < 0 ? 0 - uint64_t(value) : uint64_t(value); }

// Each column's greatest common divisor and largest magnitude. Most cells repeat the one above them.
inline void measure_columns(const int64_t* values, size_t rows, size_t width, uint64_t* divisor, uint64_t* largest) {
  for (size_t row = 0; row < rows; ++row, values += width) {
    for (size_t i = 0; i < width; ++i) {
      if (row && values[i] == (values - width)[i]) continue;
      const uint64_t value = magnitude(values[i]);
      largest[i] = std::max(largest[i], value);
      if (divisor[i] == 0 || value % divisor[i]) divisor[i] = std::gcd(divisor[i], value);
    }
  }
}

// Each cell over its column's unit, to the nearest whole number.
inline void divide_columns(const int64_t* values, size_t rows, size_t width, const uint64_t* unit, int64_t* out) {
  for (size_t row = 0; row < rows; ++row, values += width, out += width) {
    for (size_t i = 0; i < width; ++i) {
      if (row && values[i] == (values - width)[i]) {
        out[i] = (out - width)[i];
      } else {
        const uint64_t count = (magnitude(values[i]) + unit[i] / 2) / unit[i];
        out[i] = int64_t(values[i] < 0 ? 0 - count : count);
      }
    }
  }
}

}  // namespace leadline

// Fixed-point numbers: parsing decimal text, and finding and dividing out a column's unit. No float comes between,
// so nanosecond times and prices stay exact.
#pragma once

#include <algorithm>
#include <charconv>
#include <numeric>
#include <string_view>
#include <vector>

#include "levels.hpp"
#include "simd.hpp"

namespace leadline {

inline std::string_view trim(std::string_view text) {
  const auto first = text.find_first_not_of(" \t");
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(" \t") - first + 1);
}

inline bool take_sign(std::string_view& text) {
  const bool negative = !text.empty() && text.front() == '-';
  if (negative || (!text.empty() && text.front() == '+')) text.remove_prefix(1);
  return negative;
}

inline bool parse_exponent(std::string_view text, int64_t& out) {
  const bool negative = take_sign(text);
  unsigned value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  out = negative ? -int64_t(value) : value;
  return text.size() <= 3 && error == std::errc() && end == text.data() + text.size();
}

inline bool is_missing(std::string_view text) {
  return text.empty() || text == "nan" || text == "NaN" || text == "NA" || text == "null" ||
         text == "9223372036854775807";
}

// Sets `out` to the number times 10^decimals, rounded half away from zero, or to kUndefined for an empty
// cell. Returns false for anything that is not a number, or that does not fit.
inline bool parse_decimal(std::string_view text, int decimals, char point, int64_t& out) {
  text = trim(text);
  out = kUndefined;
  if (is_missing(text)) return true;
  const bool negative = take_sign(text);

  int64_t digits = 0, whole_digits = -1, exponent = 0;
  size_t end = 0;
  for (; end < text.size(); ++end) {
    if (text[end] >= '0' && text[end] <= '9') {
      ++digits;
    } else if (text[end] == point && whole_digits < 0) {
      whole_digits = digits;
    } else {
      if ((text[end] | 0x20) != 'e' || !parse_exponent(text.substr(end + 1), exponent)) return false;
      break;
    }
  }
  if (digits == 0) return false;

  int64_t remaining = (whole_digits < 0 ? digits : whole_digits) + exponent + decimals, value = 0;
  const auto push = [&value](int digit) {
    return !__builtin_mul_overflow(value, 10, &value) && !__builtin_add_overflow(value, digit, &value);
  };
  for (size_t i = 0; i < end && remaining >= 0; ++i) {
    if (text[i] == point) continue;
    if (remaining-- > 0) {
      if (!push(text[i] - '0')) return false;
    } else if (text[i] >= '5' && __builtin_add_overflow(value, 1, &value)) {
      return false;
    }
  }
  for (; remaining > 0; --remaining) {
    if (!push(0)) return false;
  }
  out = negative ? -value : value;
  return true;
}

inline uint64_t magnitude(int64_t value) { return value < 0 ? 0 - uint64_t(value) : uint64_t(value); }

// Exact division by a unit for each column, without dividing: a multiple of an odd number, times that number's inverse
// modulo 2^64, is the quotient, and any other value gives more than a quotient can be. So whole rows vectorise.
class ColumnUnits {
 public:
  ColumnUnits(const uint64_t* units, size_t width) : twos_(width), inverse_(width), max_quotient_(width) {
    for (size_t i = 0; i < width; ++i) set(i, units[i]);
  }

  // A unit of 0 divides only 0.
  void set(size_t column, uint64_t unit) {
    twos_[column] = unit ? __builtin_ctzll(unit) : 0;
    const uint64_t odd = unit ? unit >> twos_[column] : 1;
    uint64_t inverse = odd;  // right in its last three bits, and each of Newton's steps doubles that
    for (int step = 0; step < 5; ++step) inverse *= 2 - odd * inverse;
    inverse_[column] = inverse;
    max_quotient_[column] = unit ? UINT64_MAX / unit : 0;
  }

  LEADLINE_INLINE bool divides(const int64_t* row) const {
    uint64_t has_rest = 0;
    for (size_t i = 0; i < twos_.size(); ++i) {
      const uint64_t value = magnitude(row[i]), shifted = value >> twos_[i];
      has_rest |= ((shifted << twos_[i]) ^ value) | (shifted * inverse_[i] > max_quotient_[i]);
    }
    return !has_rest;
  }

  LEADLINE_INLINE int64_t quotient(int64_t multiple, size_t column) const {
    return uint64_t(multiple >> twos_[column]) * inverse_[column];
  }

 private:
  std::vector<uint64_t> twos_, inverse_, max_quotient_;
};

// Updates each column's greatest common divisor and largest magnitude.
LEADLINE_CLONES inline void measure_columns(const int64_t* values, size_t rows, size_t width, uint64_t* divisor,
                                            uint64_t* __restrict largest) {
  ColumnUnits units(divisor, width);
  for (size_t row = 0; row < rows; ++row, values += width) {
    for (size_t i = 0; i < width; ++i) largest[i] = std::max(largest[i], magnitude(values[i]));
    if (units.divides(values)) continue;
    for (size_t i = 0; i < width; ++i) units.set(i, divisor[i] = std::gcd(divisor[i], magnitude(values[i])));
  }
}

// Divides each cell by its column's unit. Returns whether all were multiples.
template <typename Number>
LEADLINE_CLONES bool divide_columns(const int64_t* values, size_t rows, size_t width, const uint64_t* unit,
                                    Number* __restrict out) {
  const ColumnUnits units(unit, width);
  for (size_t row = 0; row < rows; ++row, values += width, out += width) {
    if (!units.divides(values)) return false;
    for (size_t i = 0; i < width; ++i) out[i] = units.quotient(values[i], i);
  }
  return true;
}

}  // namespace leadline

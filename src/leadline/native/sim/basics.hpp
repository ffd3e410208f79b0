// What the simulator's headers need of a standard library, which NVRTC lacks.
//
// Both devices must give the same bits, so real numbers meet only + - * / and sqrt, with no contraction.
#pragma once

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using int32_t = int;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <math.h>
#include <stdint.h>
#endif

namespace leadline::sim {

constexpr int64_t kNever = 0x7fffffffffffffff;
constexpr int kDepth = 10;

template <typename T>
inline T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
inline T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
inline T absolute(T value) {
  return value < 0 ? -value : value;
}

template <typename T>
inline int64_t sign(T value) {
  return (value > 0) - (value < 0);
}

// The index of the highest bit that is set. There must be one.
inline int highest_bit(int bits) {
#ifdef __CUDACC_RTC__
  return 31 - __clz(bits);
#else
  return 31 - __builtin_clz(bits);
#endif
}

// Rounds down, into the range from 0 to 2^53. NaN gives 0.
inline int64_t floor_count(double value) { return value > 0 ? int64_t(min(value, 0x1p53)) : 0; }

// The natural logarithm for x >= 1, to a relative 1e-15.
inline double logarithm(double x) {
  double halvings = 0;
  for (; x > 1.4142135623730951; x *= 0.5) ++halvings;
  const double z = (x - 1) / (x + 1);
  double series = 0;
  for (int n = 19; n > 0; n -= 2) series = 1.0 / n + z * z * series;
  return halvings * 0.6931471805599453 + 2 * z * series;
}

// SplitMix64's output function.
inline uint64_t splitmix64(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

}  // namespace leadline::sim

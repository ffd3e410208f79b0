// Loops that vectorise on any processor, and the means to spread them over instruction sets and cores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <future>
#include <vector>

// The loader picks a clone. All clones give the same bits, since no sum is reordered or fused.
#if defined(__x86_64__) && defined(__GLIBC__)
#define LEADLINE_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#define LEADLINE_HAS_CLONES
#else
#define LEADLINE_CLONES
#endif
#define LEADLINE_INLINE inline __attribute__((always_inline))

namespace leadline {

inline const char* instruction_set() {
#ifdef LEADLINE_HAS_CLONES
  if (__builtin_cpu_supports("avx512f")) return "AVX-512";
  if (__builtin_cpu_supports("avx2")) return "AVX2";
#endif
  return "portable";
}

// exp to a relative 3e-7, without a library call that would stop the caller's loop vectorising. NaN passes.
LEADLINE_INLINE float inline_exp(float x) {
  x = x > 80.f ? 80.f : x;
  x = x < -80.f ? -80.f : x;
  constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves a whole number in the low bits
  const float shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return series * power;
}

LEADLINE_INLINE float sigmoid(float x) { return 1 / (1 + inline_exp(-x)); }
LEADLINE_INLINE float inline_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

// y += x @ matrix, for a square row-major matrix.
LEADLINE_INLINE void add_product(const float* __restrict x, const float* __restrict matrix, int64_t n,
                                 float* __restrict y) {
  int64_t k = 0;
  for (; k + 4 <= n; k += 4) {  // four rows a pass, to load and store y a quarter as often
    const float* row = matrix + k * n;
    for (int64_t i = 0; i < n; ++i) {
      y[i] += (x[k] * row[i] + x[k + 1] * row[n + i]) + (x[k + 2] * row[2 * n + i] + x[k + 3] * row[3 * n + i]);
    }
  }
  for (; k < n; ++k) {
    for (int64_t i = 0; i < n; ++i) y[i] += x[k] * matrix[k * n + i];
  }
}

// Calls work(lane) for every lane. Lanes share nothing, so the number of threads never changes a result.
template <typename Work>
void for_each_lane(int64_t lanes, int64_t threads, const Work& work) {
  threads = std::max<int64_t>(1, std::min(threads, lanes));
  const auto share = [&](int64_t first) {
    for (int64_t lane = first; lane < lanes; lane += threads) work(lane);
  };
  std::vector<std::future<void>> others;
  for (int64_t i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, share, i));
  share(0);
  for (auto& other : others) other.get();
}

}  // namespace leadline

// Math that vectorises on any processor, dispatch by instruction set, and a parallel loop.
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

// exp to a relative 3e-7, without a library call that would stop the caller's loop vectorising. NaN stays NaN.
LEADLINE_INLINE float inline_exp(float x) {
  x = x > 80.f ? 80.f : x;
  x = x < -80.f ? -80.f : x;
  constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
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

// Calls work(i) for every i below `count`. The calls share nothing, so the number of threads never changes a result.
template <typename Work>
void parallel_for(int64_t count, int64_t threads, const Work& work) {
  threads = std::max<int64_t>(1, std::min(threads, count));
  const auto worker = [&](int64_t first) {
    for (int64_t i = first; i < count; i += threads) work(i);
  };
  std::vector<std::future<void>> futures;
  for (int64_t i = 1; i < threads; ++i) futures.push_back(std::async(std::launch::async, worker, i));
  worker(0);
  for (auto& future : futures) future.get();
}

}  // namespace leadline

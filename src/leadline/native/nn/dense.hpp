// A linear layer for one event at a time. Its speed is that of reading the weights from the L2 cache.
#pragma once

#include <new>

#include "simd.hpp"

namespace leadline {

// An allocator that aligns to cache lines, since a load that straddles two of them costs double.
template <typename T>
struct CacheAligned {
  using value_type = T;
  CacheAligned() = default;
  template <typename Other>
  CacheAligned(const CacheAligned<Other>&) {}
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t(64))); }
  void deallocate(T* memory, size_t) { ::operator delete(memory, std::align_val_t(64)); }
  bool operator==(const CacheAligned&) const { return true; }
  bool operator!=(const CacheAligned&) const { return false; }
};
using Floats = std::vector<float, CacheAligned<float>>;

// Outputs are computed in panels whose sums stay in registers: 64 wide, and 32 at the end.
constexpr int64_t kPanel = 64;
inline int64_t padded(int64_t count) { return (count + kPanel / 2 - 1) / (kPanel / 2) * (kPanel / 2); }

template <int Width>
LEADLINE_INLINE const float* panel_product(const float* __restrict packed, const float* __restrict x, int64_t inputs,
                                           float* __restrict y) {
  float sums[Width];
  for (int i = 0; i < Width; ++i) sums[i] = packed[i];
  packed += Width;
  for (int64_t k = 0; k < inputs; ++k, packed += Width) {
    for (int i = 0; i < Width; ++i) sums[i] += x[k] * packed[i];
  }
  for (int i = 0; i < Width; ++i) y[i] = sums[i];
  return packed;
}

LEADLINE_CLONES inline void packed_product(const float* packed, const float* x, int64_t inputs, int64_t outputs,
                                           float* y) {
  int64_t first = 0;
  for (; first + kPanel <= outputs; first += kPanel) packed = panel_product<kPanel>(packed, x, inputs, y + first);
  if (first < outputs) panel_product<kPanel / 2>(packed, x, inputs, y + first);
}

class Dense {
 public:
  // `weight` is [outputs, inputs]. It is packed panel by panel: the biases, then a row per input.
  Dense(const float* weight, const float* bias, int64_t outputs, int64_t inputs)
      : inputs(inputs), outputs(outputs), result_(padded(outputs)) {
    packed_.reserve(padded(outputs) * (inputs + 1));
    for (int64_t first = 0; first < outputs; first += kPanel) {
      const int64_t end = std::min(first + kPanel, padded(outputs));
      for (int64_t k = -1; k < inputs; ++k) {
        for (int64_t i = first; i < end; ++i)
          packed_.push_back(i >= outputs ? 0 : k < 0 ? bias[i] : weight[i * inputs + k]);
      }
    }
  }

  // The caller may change the result, which stays valid until the next call.
  float* operator()(const float* x) {
    packed_product(packed_.data(), x, inputs, result_.size(), result_.data());
    return result_.data();
  }

  int64_t inputs, outputs;

 private:
  Floats packed_, result_;
};

}  // namespace leadline

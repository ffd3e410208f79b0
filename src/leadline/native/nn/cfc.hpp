// One lane of the CfC: h += rate (tanh(drive + R h) - h). Sequences are [steps, width].
#pragma once

#include "simd.hpp"

namespace leadline {

// `transposed` is R with rows by input. `befores` and `targets` keep each step's h and tanh for backward.
LEADLINE_CLONES inline void cfc_forward(int64_t steps, int64_t width, const float* drive, const float* transposed,
                                        const float* rate, const bool* reset, const float* initial,
                                        float* __restrict states, float* __restrict befores,
                                        float* __restrict targets) {
  for (int64_t t = 0; t < steps; ++t) {
    const int64_t row = t * width;
    const float* last = t ? states + row - width : initial;
    float *before = befores + row, *target = targets + row;
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) before[i] = keep * last[i];
    std::copy_n(drive + row, width, target);
    add_product(before, transposed, width, target);
    for (int64_t i = 0; i < width; ++i) {
      target[i] = inline_tanh(target[i]);
      states[row + i] = before[i] + rate[i] * (target[i] - before[i]);
    }
  }
}

// `carry` leaves as the gradient of the initial state, and `d_rate` as this lane's share.
LEADLINE_CLONES inline void cfc_backward(int64_t steps, int64_t width, const float* recurrent, const float* rate,
                                         const bool* reset, const float* befores, const float* targets,
                                         const float* d_states, float* __restrict d_drive, float* __restrict d_rate,
                                         float* __restrict carry) {
  std::fill_n(carry, width, 0.f);
  std::fill_n(d_rate, width, 0.f);
  for (int64_t t = steps - 1; t >= 0; --t) {
    const int64_t row = t * width;
    for (int64_t i = 0; i < width; ++i) {
      const float grad = d_states[row + i] + carry[i], target = targets[row + i];
      d_drive[row + i] = grad * rate[i] * (1 - target * target);
      d_rate[i] += grad * (target - befores[row + i]);
      carry[i] = grad - grad * rate[i];
    }
    add_product(d_drive + row, recurrent, width, carry);
    if (reset[t]) std::fill_n(carry, width, 0.f);
  }
}

}  // namespace leadline

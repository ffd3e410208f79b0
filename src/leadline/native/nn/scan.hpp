// One lane of the gated scan: s = sigmoid(z) s + sigmoid(-z) v. Sequences are [steps, width].
#pragma once

#include "simd.hpp"

namespace leadline {

LEADLINE_CLONES inline void scan_forward(int64_t steps, int64_t width, const float* z, const float* v,
                                         const bool* reset, const float* initial, float* __restrict states) {
  const float* before = initial;
  for (int64_t t = 0; t < steps; ++t, before = states, z += width, v += width, states += width) {
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) {
      states[i] = sigmoid(z[i]) * keep * before[i] + sigmoid(-z[i]) * v[i];
    }
  }
}

// `carry` leaves as the gradient of the initial state.
LEADLINE_CLONES inline void scan_backward(int64_t steps, int64_t width, const float* z, const float* v,
                                          const bool* reset, const float* initial, const float* states,
                                          const float* d_states, float* __restrict d_z, float* __restrict d_v,
                                          float* __restrict carry) {
  std::fill_n(carry, width, 0.f);
  for (int64_t t = steps - 1; t >= 0; --t) {
    const int64_t row = t * width;
    const float* before = t ? states + row - width : initial;
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) {
      const float decay = sigmoid(z[row + i]), intake = sigmoid(-z[row + i]);
      const float grad = d_states[row + i] + carry[i];
      d_v[row + i] = grad * intake;
      d_z[row + i] = grad * decay * intake * (keep * before[i] - v[row + i]);
      carry[i] = grad * decay * keep;
    }
  }
}

}  // namespace leadline

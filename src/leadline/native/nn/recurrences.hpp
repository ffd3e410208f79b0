// The gated scan and the CfC for one sequence, forward and backward. Sequences are [seq_len, width].
#pragma once

#include "simd.hpp"

namespace leadline {

// The gated scan: s = sigmoid(z) s + sigmoid(-z) v.
LEADLINE_CLONES inline void scan_forward(int64_t seq_len, int64_t width, const float* z, const float* v,
                                         const bool* reset, const float* initial, float* __restrict states) {
  const float* prev = initial;
  for (int64_t t = 0; t < seq_len; ++t, prev = states, z += width, v += width, states += width) {
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) {
      states[i] = sigmoid(z[i]) * keep * prev[i] + sigmoid(-z[i]) * v[i];
    }
  }
}

// On return, `carry` is the gradient of the initial state.
LEADLINE_CLONES inline void scan_backward(int64_t seq_len, int64_t width, const float* z, const float* v,
                                          const bool* reset, const float* initial, const float* states,
                                          const float* d_states, float* __restrict d_z, float* __restrict d_v,
                                          float* __restrict carry) {
  std::fill_n(carry, width, 0.f);
  for (int64_t t = seq_len - 1; t >= 0; --t) {
    const int64_t row = t * width;
    const float* prev = t ? states + row - width : initial;
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) {
      const float decay = sigmoid(z[row + i]), update_gate = sigmoid(-z[row + i]);
      const float grad = d_states[row + i] + carry[i];
      d_v[row + i] = grad * update_gate;
      d_z[row + i] = grad * decay * update_gate * (keep * prev[i] - v[row + i]);
      carry[i] = grad * decay * keep;
    }
  }
}

// y += x @ matrix, for a square row-major matrix.
LEADLINE_INLINE void add_matvec(const float* __restrict x, const float* __restrict matrix, int64_t n,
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

// The CfC: h += rate (tanh(drive + R h) - h). `transposed` is R with a row per input. `h_prevs` and `targets` save each
// step's h and tanh for the backward pass.
LEADLINE_CLONES inline void cfc_forward(int64_t seq_len, int64_t width, const float* drive, const float* transposed,
                                        const float* rate, const bool* reset, const float* initial,
                                        float* __restrict states, float* __restrict h_prevs,
                                        float* __restrict targets) {
  for (int64_t t = 0; t < seq_len; ++t) {
    const int64_t row = t * width;
    const float* last = t ? states + row - width : initial;
    float *prev = h_prevs + row, *target = targets + row;
    const float keep = !reset[t];
    for (int64_t i = 0; i < width; ++i) prev[i] = keep * last[i];
    std::copy_n(drive + row, width, target);
    add_matvec(prev, transposed, width, target);
    for (int64_t i = 0; i < width; ++i) {
      target[i] = inline_tanh(target[i]);
      states[row + i] = prev[i] + rate[i] * (target[i] - prev[i]);
    }
  }
}

// On return, `carry` is the gradient of the initial state, and `d_rate` is this sequence's part of the rate's.
LEADLINE_CLONES inline void cfc_backward(int64_t seq_len, int64_t width, const float* recurrent, const float* rate,
                                         const bool* reset, const float* h_prevs, const float* targets,
                                         const float* d_states, float* __restrict d_drive, float* __restrict d_rate,
                                         float* __restrict carry) {
  std::fill_n(carry, width, 0.f);
  std::fill_n(d_rate, width, 0.f);
  for (int64_t t = seq_len - 1; t >= 0; --t) {
    const int64_t row = t * width;
    for (int64_t i = 0; i < width; ++i) {
      const float grad = d_states[row + i] + carry[i], target = targets[row + i];
      d_drive[row + i] = grad * rate[i] * (1 - target * target);
      d_rate[i] += grad * (target - h_prevs[row + i]);
      carry[i] = grad - grad * rate[i];
    }
    add_matvec(d_drive + row, recurrent, width, carry);
    if (reset[t]) std::fill_n(carry, width, 0.f);
  }
}

}  // namespace leadline

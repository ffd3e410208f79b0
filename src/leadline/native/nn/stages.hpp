// The layers of the Python package `nn`, one event at a time.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>

#include "dense.hpp"
#include "recurrences.hpp"

namespace leadline {

// One layer. Its `step` holds the weights and the result's memory, so that it allocates nothing.
struct Stage {
  using Step = std::function<const float*(const float* x, Floats& state)>;

  int64_t inputs, outputs;
  Floats state;  // recurrent: it is zeroed at a reset, and saved with the stream
  Step step;
};
using StagePtr = std::shared_ptr<Stage>;

inline StagePtr make_stage(int64_t inputs, int64_t outputs, int64_t state_size, Stage::Step step) {
  return std::make_shared<Stage>(Stage{inputs, outputs, Floats(state_size), step});
}

inline void require_fit(bool sizes_fit) {
  if (!sizes_fit) throw std::invalid_argument("the sizes of a stage's weights do not fit each other");
}

// Sums term(i) in sixteen running sums, so that the loop vectorises without the compiler reordering anything.
template <typename Term>
LEADLINE_INLINE float sum_of(int64_t count, const Term& term) {
  float sums[16] = {};
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int j = 0; j < 16; ++j) sums[j] += term(i + j);
  }
  for (; i < count; ++i) sums[0] += term(i);
  for (int half = 8; half; half /= 2) {
    for (int j = 0; j < half; ++j) sums[j] += sums[j + half];
  }
  return sums[0];
}

// Computes erfc to 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
LEADLINE_INLINE float gelu(float x) {
  const float z = std::abs(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  const float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * inline_exp(-std::min(z * z, 40.f));
  return x * (x > 0 ? 1 - tail : tail);
}

// Runs a loop as compiled for the best instruction set that this processor has.
#define LEADLINE_LOOP(...) vectorised([=]() __attribute__((always_inline)) __VA_ARGS__)
template <typename Loop>
LEADLINE_CLONES void vectorised(const Loop loop) {
  loop();
}

// One step of the gated scan.
inline void scan_step(const float* z, const float* v, Floats& state, Floats& scratch) {
  constexpr bool kNoReset = false;
  scan_forward(1, state.size(), z, v, &kNoReset, state.data(), scratch.data());
  state.swap(scratch);
}

// Standardises and clips the first inputs.
inline StagePtr scale_stage(int64_t inputs, Floats centre, Floats inverse_scale, float clip) {
  const int64_t n = centre.size();
  require_fit(centre.size() == inverse_scale.size() && n <= inputs && clip > 0);
  return make_stage(inputs, n, 0, [=, y = Floats(n)](const float* x, Floats&) mutable {
    for (int64_t i = 0; i < n; ++i) {
      const float scaled = std::clamp((x[i] - centre[i]) * inverse_scale[i], -clip, clip);
      y[i] = std::abs(scaled) < 1e-15f ? 0 : scaled;  // decaying means become subnormal, which multiply slowly
    }
    return y.data();
  });
}

inline StagePtr linear_stage(Dense dense) {
  return make_stage(dense.inputs, dense.outputs, 0, [=](const float* x, Floats&) mutable { return dense(x); });
}

inline StagePtr embedding_stage(Dense dense) {
  const int64_t n = dense.outputs;
  return make_stage(dense.inputs, n, 0, [=](const float* x, Floats&) mutable {
    float* y = dense(x);
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) y[i] = gelu(y[i]);
    });
    return y;
  });
}

// Gives what the cell gives, and then the cell's input.
inline StagePtr skip_stage(StagePtr cell) {
  require_fit(cell != nullptr);
  const int64_t n = cell->outputs + cell->inputs;
  return make_stage(cell->inputs, n, cell->state.size(), [=, y = Floats(n)](const float* x, Floats& state) mutable {
    std::copy_n(x, cell->inputs, std::copy_n(cell->step(x, state), cell->outputs, y.data()));
    return y.data();
  });
}

inline StagePtr gate_stage(Dense score) {
  const int64_t n = score.inputs;
  require_fit(score.outputs == n);
  return make_stage(n, n, 0, [=](const float* x, Floats&) mutable {
    float* y = score(x);
    const float max_score = *std::max_element(y, y + n);
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) y[i] = inline_exp(std::max(y[i] - max_score, -40.f));
      const float scale = n / sum_of(n, [&](int64_t i) { return y[i]; });
      for (int64_t i = 0; i < n; ++i) y[i] *= scale * x[i];
    });
    return y;
  });
}

// `w_gates` gives the decay logits, then the values.
inline StagePtr state_space_stage(Dense w_in, Dense w_gates, Dense w_c) {
  const int64_t n = w_in.outputs, d_state = w_c.inputs;
  require_fit(w_gates.inputs == n && w_gates.outputs == 2 * d_state && w_c.outputs == n);
  return make_stage(w_in.inputs, n, d_state, [=, scratch = Floats(d_state)](const float* x, Floats& state) mutable {
    float* u = w_in(x);
    const float* gates = w_gates(u);
    scan_step(gates, gates + d_state, state, scratch);
    const float* from_state = w_c(state.data());
    for (int64_t i = 0; i < n; ++i) u[i] += from_state[i];
    return u;
  });
}

inline StagePtr norm_stage(Floats weight, Floats bias, float epsilon) {
  const int64_t n = weight.size();
  require_fit(weight.size() == bias.size());
  return make_stage(n, n, 0, [=, y = Floats(n)](const float* x, Floats&) mutable {
    const float mean = sum_of(n, [&](int64_t i) { return x[i]; }) / n;
    const float variance = sum_of(n, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / n;
    const float scale = 1 / std::sqrt(variance + epsilon);
    for (int64_t i = 0; i < n; ++i) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    return y.data();
  });
}

// Gives its input plus the pooled mean. The state is the weighted sum of the inputs, then the sum of the weights.
inline StagePtr pool_stage(Floats query, float decay_logit) {
  const int64_t n = query.size();
  Floats decay_logits(n + 1, decay_logit), y(n + 1), scratch(n + 1);
  return make_stage(n, n, n + 1, [=](const float* x, Floats& state) mutable {
    const float score = sum_of(n, [&](int64_t i) { return x[i] * query[i]; }) / std::sqrt(float(n));
    const float weight = y[n] = inline_exp(5 * inline_tanh(score));
    for (int64_t i = 0; i < n; ++i) y[i] = weight * x[i];
    scan_step(decay_logits.data(), y.data(), state, scratch);
    const float scale = 1 / state[n];
    for (int64_t i = 0; i < n; ++i) y[i] = x[i] + state[i] * scale;
    return y.data();
  });
}

inline StagePtr cfc_stage(Dense w_drive, Dense w_recurrent, Floats rates) {
  const int64_t n = w_drive.outputs;
  require_fit(w_recurrent.inputs == n && w_recurrent.outputs == n && int64_t(rates.size()) == n);
  return make_stage(w_drive.inputs, n, n, [=](const float* x, Floats& state) mutable {
    float* h = state.data();
    const float *drive = w_drive(x), *feedback = w_recurrent(h), *rate = rates.data();
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) h[i] += rate[i] * (inline_tanh(drive[i] + feedback[i]) - h[i]);
    });
    return h;
  });
}

// Each layer gives the reset gate, the update gate and the candidate, in PyTorch's order.
inline StagePtr gru_stage(Dense w_drive, Dense w_recurrent) {
  const int64_t n = w_recurrent.inputs;
  require_fit(w_drive.outputs == 3 * n && w_recurrent.outputs == 3 * n);
  return make_stage(w_drive.inputs, n, n, [=](const float* x, Floats& state) mutable {
    float* h = state.data();
    const float *drive = w_drive(x), *feedback = w_recurrent(h);
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) {
        const float candidate = inline_tanh(drive[2 * n + i] + sigmoid(drive[i] + feedback[i]) * feedback[2 * n + i]);
        h[i] = candidate + sigmoid(drive[n + i] + feedback[n + i]) * (h[i] - candidate);
      }
    });
    return h;
  });
}

// Each head's readout gives the gate of each of its outputs, and then their main values.
inline StagePtr heads_stage(Dense w_hidden, std::vector<Dense> readouts, Dense skip) {
  const int64_t n = w_hidden.outputs, heads = readouts.size(), each = readouts.at(0).outputs / 2;
  require_fit(skip.inputs == w_hidden.inputs && skip.outputs == each * heads);
  for (const Dense& readout : readouts) require_fit(readout.outputs == 2 * each && readout.inputs * heads == n);
  return make_stage(skip.inputs, skip.outputs, 0, [=](const float* x, Floats&) mutable {
    float *hidden = w_hidden(x), *outputs = skip(x);
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) hidden[i] = gelu(hidden[i]);
    });
    for (int64_t head = 0; head < heads; ++head) {
      const float* readout = readouts[head](hidden + head * readouts[head].inputs);
      for (int64_t i = 0; i < each; ++i) outputs[each * head + i] += sigmoid(readout[i]) * readout[each + i];
    }
    return outputs;
  });
}

// A sequence of stages. Its outputs, weighted, are added to the other chains'.
class Chain {
 public:
  Chain(std::vector<StagePtr> stages, Floats weights) : stages(stages), weights_(weights) {
    if (stages.empty()) throw std::invalid_argument("a chain needs a stage");
    for (const StagePtr& stage : stages) require_fit(stage != nullptr);
    for (size_t i = 0; i < stages.size(); ++i) {
      if (stages[i]->outputs != (i + 1 < stages.size() ? stages[i + 1]->inputs : outputs())) {
        throw std::invalid_argument("a stage's outputs do not fit what follows it");
      }
    }
  }

  int64_t inputs() const { return stages[0]->inputs; }
  int64_t outputs() const { return weights_.size(); }

  // `sums` is [horizons, stride]. The chain gives the first few of each row.
  void add_outputs(const float* x, bool reset, int64_t horizons, int64_t stride, float* sums) {
    for (const auto& stage : stages) {
      if (reset) std::fill(stage->state.begin(), stage->state.end(), 0.f);
      x = stage->step(x, stage->state);
    }
    for (int64_t h = 0, each = outputs() / horizons; h < horizons; ++h) {
      for (int64_t i = 0; i < each; ++i) sums[h * stride + i] += weights_[h * each + i] * x[h * each + i];
    }
  }

  std::vector<StagePtr> stages;

 private:
  Floats weights_;
};

}  // namespace leadline

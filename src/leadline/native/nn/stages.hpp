// The layers of nn/, one event at a time. Each stage keeps its readout state and result, so a step allocates nothing.
#pragma once

#include <cmath>

#include "dense.hpp"
#include "recurrences.hpp"

namespace leadline {

class Stage {
 public:
  Stage(int64_t inputs, int64_t outputs, int64_t state_size = 0)
      : inputs(inputs), outputs(outputs), state(state_size) {}
  virtual ~Stage() = default;
  virtual const float* step(const float* x) = 0;

  const int64_t inputs, outputs;
  Floats state;
};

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

class Scale : public Stage {
 public:
  Scale(int64_t inputs, int64_t first, Floats centre, Floats inverse_scale, float clip)
      : Stage(inputs, centre.size()),
        first_(first),
        clip_(clip),
        centre_(centre),
        inverse_(inverse_scale),
        y_(outputs) {}

  const float* step(const float* x) override {
    for (int64_t i = 0; i < outputs; ++i) {
      const float scaled = std::clamp((x[first_ + i] - centre_[i]) * inverse_[i], -clip_, clip_);
      y_[i] = std::abs(scaled) < 1e-15f ? 0 : scaled;  // decaying means become subnormal, which multiply slowly
    }
    return y_.data();
  }

 private:
  int64_t first_;
  float clip_;
  Floats centre_, inverse_, y_;
};

class Linear : public Stage {
 public:
  explicit Linear(Dense dense) : Stage(dense.inputs, dense.outputs), dense_(dense) {}
  const float* step(const float* x) override { return dense_(x); }

 private:
  Dense dense_;
};

class FeatureGate : public Stage {
 public:
  explicit FeatureGate(Dense score) : Stage(score.inputs, score.inputs), score_(score) {}

  const float* step(const float* x) override {
    float* y = score_(x);
    const int64_t n = outputs;
    const float max_score = *std::max_element(y, y + n);
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) y[i] = inline_exp(std::max(y[i] - max_score, -40.f));
      const float scale = n / sum_of(n, [&](int64_t i) { return y[i]; });
      for (int64_t i = 0; i < n; ++i) y[i] *= scale * x[i];
    });
    return y;
  }

 private:
  Dense score_;
};

// One step of the gated scan.
inline void scan_step(const float* z, const float* v, Floats& state, Floats& scratch) {
  constexpr bool kNoReset = false;
  scan_forward(1, state.size(), z, v, &kNoReset, state.data(), scratch.data());
  state.swap(scratch);
}

class StateSpace : public Stage {
 public:
  // `gates` gives the decay logits, then the values.
  StateSpace(Dense in, Dense gates, Dense out)
      : Stage(in.inputs, in.outputs, out.inputs), in_(in), gates_(gates), out_(out), scratch_(state) {}

  const float* step(const float* x) override {
    float* u = in_(x);
    const float* gates = gates_(u);
    scan_step(gates, gates + state.size(), state, scratch_);
    const float* from_state = out_(state.data());
    for (int64_t i = 0; i < outputs; ++i) u[i] += from_state[i];
    return u;
  }

 private:
  Dense in_, gates_, out_;
  Floats scratch_;
};

class LayerNorm : public Stage {
 public:
  LayerNorm(Floats weight, Floats bias, float epsilon)
      : Stage(weight.size(), weight.size()), weight_(weight), bias_(bias), y_(outputs), epsilon_(epsilon) {}

  const float* step(const float* x) override {
    const float mean = sum_of(outputs, [&](int64_t i) { return x[i]; }) / outputs;
    const float variance = sum_of(outputs, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / outputs;
    const float scale = 1 / std::sqrt(variance + epsilon_);
    for (int64_t i = 0; i < outputs; ++i) y_[i] = (x[i] - mean) * scale * weight_[i] + bias_[i];
    return y_.data();
  }

 private:
  Floats weight_, bias_, y_;
  float epsilon_;
};

// Returns its input plus the pooled mean.
class AttentionPool : public Stage {
 public:
  AttentionPool(Floats query, float decay_logit)
      : Stage(query.size(), query.size(), query.size() + 1),
        query_(query),
        decay_logits_(state.size(), decay_logit),
        y_(state),
        scratch_(state) {}

  const float* step(const float* x) override {
    const float score = sum_of(outputs, [&](int64_t i) { return x[i] * query_[i]; }) / std::sqrt(float(outputs));
    const float weight = y_[outputs] = inline_exp(5 * inline_tanh(score));
    for (int64_t i = 0; i < outputs; ++i) y_[i] = weight * x[i];
    scan_step(decay_logits_.data(), y_.data(), state, scratch_);
    const float scale = 1 / state[outputs];
    for (int64_t i = 0; i < outputs; ++i) y_[i] = x[i] + state[i] * scale;
    return y_.data();
  }

 private:
  Floats query_, decay_logits_, y_, scratch_;
};

class Cfc : public Stage {
 public:
  Cfc(Dense drive, Dense recurrent, Floats rate)
      : Stage(drive.inputs, drive.outputs, drive.outputs), drive_(drive), recurrent_(recurrent), rate_(rate) {}

  const float* step(const float* x) override {
    float* h = state.data();
    const float *drive = drive_(x), *feedback = recurrent_(h), *rate = rate_.data();
    const int64_t n = outputs;
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) h[i] += rate[i] * (inline_tanh(drive[i] + feedback[i]) - h[i]);
    });
    return h;
  }

 private:
  Dense drive_, recurrent_;
  Floats rate_;
};

class Gru : public Stage {
 public:
  // Each layer gives the reset gate, the update gate and the candidate, in PyTorch's order.
  Gru(Dense drive, Dense recurrent)
      : Stage(drive.inputs, recurrent.inputs, recurrent.inputs), drive_(drive), recurrent_(recurrent) {}

  const float* step(const float* x) override {
    float* h = state.data();
    const float *drive = drive_(x), *feedback = recurrent_(h);
    const int64_t n = outputs;
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) {
        const float candidate = inline_tanh(drive[2 * n + i] + sigmoid(drive[i] + feedback[i]) * feedback[2 * n + i]);
        h[i] = candidate + sigmoid(drive[n + i] + feedback[n + i]) * (h[i] - candidate);
      }
    });
    return h;
  }

 private:
  Dense drive_, recurrent_;
};

class GatedHeads : public Stage {
 public:
  // Each head's readout gives its two gates, then its two main values.
  GatedHeads(Dense hidden, std::vector<Dense> readouts, Dense skip)
      : Stage(skip.inputs, skip.outputs), hidden_(hidden), skip_(skip), readouts_(readouts) {}

  const float* step(const float* x) override {
    float *hidden = hidden_(x), *logits = skip_(x);
    const int64_t n = hidden_.outputs;
    LEADLINE_LOOP({
      for (int64_t i = 0; i < n; ++i) hidden[i] = gelu(hidden[i]);
    });
    for (size_t head = 0; head < readouts_.size(); ++head) {
      const float* readout = readouts_[head](hidden + head * readouts_[head].inputs);
      for (int i = 0; i < 2; ++i) logits[2 * head + i] += sigmoid(readout[i]) * readout[2 + i];
    }
    return logits;
  }

 private:
  Dense hidden_, skip_;
  std::vector<Dense> readouts_;
};

}  // namespace leadline

// A sequence of stages. Its output, weighted, is added to the logits.
#pragma once

#include "stages.hpp"

namespace leadline {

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

  void add_logits(const float* x, bool reset, float* logits) {
    for (const auto& stage : stages) {
      if (reset) std::fill(stage->state.begin(), stage->state.end(), 0.f);
      x = stage->step(x, stage->state);
    }
    for (int64_t i = 0; i < outputs(); ++i) logits[i] += weights_[i] * x[i];
  }

  std::vector<StagePtr> stages;

 private:
  Floats weights_;
};

}  // namespace leadline

// Boosted trees of one depth, held as heaps. forecast/tree_heaps.py describes the layout.
#pragma once

#include "stages.hpp"

namespace leadline {

class Trees {
 public:
  // It reads the arrays where they lie. `nodes` is 2^depth.
  Trees(int64_t inputs, const int32_t* features, const float* values, int64_t nodes, std::vector<int64_t> starts)
      : inputs(inputs), features_(features), values_(values), nodes_(nodes), starts_(starts) {
    require_fit(starts.size() > 1 && !starts[0] && std::is_sorted(starts.begin(), starts.end()));
    require_fit(nodes > 0 && !(nodes & (nodes - 1)));
    require_fit(std::all_of(features, features + trees() * nodes, [=](int32_t at) { return at >= 0 && at < inputs; }));
  }

  const int64_t inputs;
  int64_t outputs() const { return starts_.size() - 1; }
  int64_t trees() const { return starts_.back(); }

  // Trees are walked side by side, so that their loads overlap, and are summed in order, as the GPU does.
  void operator()(const float* x, float* logits) const {
    for (int64_t output = 0; output < outputs(); ++output) {
      float sum = 0;
      int64_t tree = starts_[output];
      for (; tree + 8 <= starts_[output + 1]; tree += 8) add_leaves<8>(tree, x, sum);
      for (; tree < starts_[output + 1]; ++tree) add_leaves<1>(tree, x, sum);
      logits[output] = sum;
    }
  }

  // The stage holds a copy of the arrays.
  StagePtr stage() const {
    const std::vector<int32_t> features(features_, features_ + trees() * nodes_);
    const Floats values(values_, values_ + 2 * trees() * nodes_);
    auto step = [=, trees = *this, y = Floats(outputs())](const float* x, Floats&) mutable {
      trees.features_ = features.data(), trees.values_ = values.data();
      trees(x, y.data());
      return y.data();
    };
    return make_stage(inputs, outputs(), 0, step);
  }

 private:
  template <int kCount>
  void add_leaves(int64_t first, const float* x, float& sum) const {
    const int32_t* features = features_ + first * nodes_;
    const float* values = values_ + 2 * first * nodes_;
    int64_t node[kCount];
    std::fill_n(node, kCount, 1);
    for (int64_t width = 1; width < nodes_; width *= 2) {
      for (int i = 0; i < kCount; ++i) {
        node[i] = 2 * node[i] + (x[features[i * nodes_ + node[i]]] > values[2 * i * nodes_ + node[i]]);
      }
    }
    for (int i = 0; i < kCount; ++i) sum += values[2 * i * nodes_ + node[i]];
  }

  const int32_t* features_;
  const float* values_;
  int64_t nodes_;
  std::vector<int64_t> starts_;
};

}  // namespace leadline

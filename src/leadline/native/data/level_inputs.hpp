// The ten levels themselves, for the models that learn their own features. data/level_inputs.py names them.
//
// Each level gives the difference and the sum of its two sides, so that swapping bids and asks only changes signs.
#pragma once

#include "levels.hpp"
#include "running.hpp"

namespace leadline {

constexpr int kLevelInputs = 4 * kLevels;

class LevelInputState : Running {
 public:
  explicit LevelInputState(double ticks_per_unit = 1) : tick_(ticks_per_unit) {}

  void reset() { *this = LevelInputState(tick_); }

  template <typename Number>
  void step(const LevelsOf<Number>& book, float* out) {
    const double mid = (double(book.bid.price[0]) + double(book.ask.price[0])) / 2;
    if (++events_ == 1) previous_mid_ = mid;
    follow(top_depth_, (double(book.bid.size[0]) + double(book.ask.size[0])) / 2, 1000);
    for (int i = 0; i < kLevels; ++i) {
      // From the previous mid, or a move of the whole book would not show.
      const double ask = book.ask.size[i] == 0 ? 0 : squash((book.ask.price[i] - previous_mid_) * tick_);
      const double bid = book.bid.size[i] == 0 ? 0 : squash((previous_mid_ - book.bid.price[i]) * tick_);
      const double ask_size = log_1p(book.ask.size[i] / top_depth_), bid_size = log_1p(book.bid.size[i] / top_depth_);
      for (const double value : {ask - bid, ask_size - bid_size, ask + bid, ask_size + bid_size}) *out++ = value;
    }
    previous_mid_ = mid;
  }

  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_, previous_mid_, top_depth_);
  }

 private:
  double tick_, previous_mid_ = 0, top_depth_ = 0;
};

}  // namespace leadline

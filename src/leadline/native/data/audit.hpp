// A look at a live feed's first books, for mistakes that would give wrong forecasts and no error.
#pragma once

#include <numeric>

#include "features.hpp"

namespace leadline {

// forecast/live/feed.py words these in the same order.
enum Doubt : int { kStrayPrice = 1, kCoarserTick = 2, kOtherDepth = 4, kNoTrades = 8, kTimeUnit = 16 };

class Audit {
 public:
  static constexpr int kEvents = 2000;

  // What the run learned from: the most levels on a side, trades per event, and whether its times had dates.
  Audit(int depth, double trading, bool dated) : learned_depth_(depth), learned_trading_(trading), dated_(dated) {}

  int doubts = 0;

  // `book` is in ticks.
  void see(int64_t ts, const LevelsOf<double>& book, const Traded& traded) {
    if (events_ == kEvents) return;
    for (const SideOf<double>* side : {&book.bid, &book.ask}) {
      for (int i = 0; i < kLevels && side->size[i] > 0; ++i) {
        depth_ = std::max(depth_, i + 1);
        if (divisor_ != 1) divisor_ = std::gcd(divisor_, int64_t(side->price[i]));
      }
    }
    traded_ |= traded.count > 0;
    if (++events_ < kEvents) return;
    if (divisor_ > 1) doubts |= kCoarserTick;
    if (2 * std::min(depth_, learned_depth_) <= std::max(depth_, learned_depth_)) doubts |= kOtherDepth;
    if (!traded_ && learned_trading_ * kEvents >= 20) doubts |= kNoTrades;
    if (dated_ && ts > 1'000'000'000 && ts < 10'000'000'000'000'000) doubts |= kTimeUnit;  // today in s, ms or µs
  }

 private:
  int learned_depth_;
  double learned_trading_;
  bool dated_;
  int events_ = 0, depth_ = 0;
  int64_t divisor_ = 0;
  bool traded_ = false;
};

}  // namespace leadline

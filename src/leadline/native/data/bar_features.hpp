// The 24 bar features, one bar at a time. data/features.py names them in the same order.
//
// Each either changes sign or stays the same when prices are turned upside down. Distances are in average true
// ranges, so the tick size and the price level do not matter. A change to any value needs a new version.
#pragma once

#include <cstdint>

#include "running.hpp"

namespace leadline {

constexpr int kBarFeatures = 24;

template <typename Number>
struct BarOf {
  Number open, high, low, close, volume;
};

class BarFeatureState : Running {
 public:
  void reset() { *this = BarFeatureState(); }

  template <typename Number>
  void step(int64_t ts, const BarOf<Number>& bar, float* out) {
    if (events_ == 0) {
      origin_ = bar.open;
      previous_ts_ = ts;
    }
    const double open = bar.open - origin_, high = bar.high - origin_, low = bar.low - origin_;
    const double close = bar.close - origin_, volume = bar.volume, before = close_ago(1), range = high - low;
    ++events_;

    const double true_range = std::max(high, before) - std::min(low, before);
    follow(fast_range_, true_range, 14);
    follow(atr_, true_range, 100);
    follow(slow_range_, true_range, 1000);
    follow(fast_volume_, volume, 14);
    follow(slow_volume_, volume, 1000);
    const double wait = double(uint64_t(ts) - uint64_t(previous_ts_));
    follow(mean_wait_, wait, 1000);

    for (const int lag : {1, 2, 3, 5, 10, 20, 60, 240}) *out++ = in_ranges((close - close_ago(lag)) / std::sqrt(lag));
    const double imbalance = ratio((close - low) - (high - close), range);
    *out++ = imbalance;
    *out++ = in_ranges(close - open);
    *out++ = in_ranges(open - before);
    *out++ = in_ranges((std::min(open, close) - low) - (high - std::max(open, close)));

    // Without volumes, the averages weigh all bars alike.
    const double weight = slow_volume_ > 0 ? volume : 1, typical = (high + low + close) / 3;
    const bool same_day = (ts - 1) / kDayNs == (previous_ts_ - 1) / kDayNs;
    const double keeps[3] = {1 - 1.0 / 20, 1 - 1.0 / 200, double(same_day)};
    for (int i = 0; i < 3; ++i) {
      traded_[i] = traded_[i] * keeps[i] + weight;
      turnover_[i] = turnover_[i] * keeps[i] + weight * typical;
      *out++ = traded_[i] > 1e-9 ? in_ranges(close - turnover_[i] / traded_[i]) : 0;
    }
    const double relative_volume = log_1p(ratio(volume, slow_volume_));
    *out++ = pressure_[0] += (imbalance * relative_volume - pressure_[0]) / 5;
    *out++ = pressure_[1] += (imbalance * relative_volume - pressure_[1]) / 30;

    const double turn = 6.283185307179586 * double(ts % kDayNs) / kDayNs;
    *out++ = in_ranges(range);
    *out++ = log_1p(ratio(fast_range_, slow_range_));
    *out++ = relative_volume;
    *out++ = log_1p(ratio(fast_volume_, slow_volume_));
    *out++ = log_1p(ratio(wait, mean_wait_));
    *out++ = std::sin(turn);
    *out++ = std::cos(turn);

    closes_[++newest_] = close;
    previous_ts_ = ts;
  }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_, origin_, closes_, newest_, previous_ts_, fast_range_, atr_, slow_range_, fast_volume_,
            slow_volume_, mean_wait_, traded_, turnover_, pressure_);
  }

 private:
  static constexpr int64_t kDayNs = 86'400'000'000'000;

  static double ratio(double a, double b) { return b > 1e-9 ? a / b : 0; }
  double in_ranges(double distance) const { return squash(ratio(distance, atr_)); }

  // Before the segment's start, this is its first open.
  double close_ago(int bars) const { return closes_[uint8_t(newest_ + 1 - bars)]; }

  double origin_ = 0, closes_[256] = {};
  uint8_t newest_ = 0;
  int64_t previous_ts_ = 0;
  double fast_range_ = 0, atr_ = 0, slow_range_ = 0, fast_volume_ = 0, slow_volume_ = 0, mean_wait_ = 0;
  double traded_[3] = {}, turnover_[3] = {}, pressure_[2] = {};
};

}  // namespace leadline

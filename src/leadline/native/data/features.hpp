// The 40 book features, one event at a time. data/features.py names them in the same order.
//
// Each either changes sign or stays the same when bids and asks are swapped, and none depends on the price
// level or on the unit of size. A change to any value needs a new version in data/features.py.
#pragma once

#include <algorithm>
#include <cmath>

#include "levels.hpp"
#include "running.hpp"

namespace leadline {

constexpr int kFeatures = 40;

// What traded since the previous event. Trades with no side add to the count alone.
struct Traded {
  double buy_volume;
  double sell_volume;
  double count;
};

template <typename Number>
class FeatureState : Running {
  using Side = SideOf<Number>;
  using Levels = LevelsOf<Number>;

 public:
  // `ticks_per_unit` converts the books' prices to the ticks that the model was trained on.
  explicit FeatureState(double ticks_per_unit = 1) : tick_(ticks_per_unit) {}

  void reset() { *this = FeatureState(tick_); }

  void step(int64_t ts, const Levels& book, const Traded& traded, float* out) {
    if (++events_ == 1) {
      previous_ = book;
      previous_ts_ = ts;
    }
    out = shape(book, out);
    out = flow(ts, book, traded, out);
    regime(book, out);
    previous_ = book;
    previous_ts_ = ts;
  }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_, previous_.bid.price, previous_.bid.size, previous_.ask.price, previous_.ask.size, previous_ts_,
            quiet_events_, top_depth_, full_depth_, mean_spread_, mean_volume_, fast_variance_, slow_variance_,
            fast_wait_us_, slow_wait_us_, memory_);
  }

 private:
  static constexpr double kMemories[3] = {5, 30, 200};  // events
  static constexpr double kFast = 50, kSlow = 1000;

  double ticks(Number a, Number b) const { return (double(a) - double(b)) * tick_; }
  double spread(const Levels& book) const { return ticks(book.ask.price[0], book.bid.price[0]); }

  // The log of the mean distance between neighbouring levels, over the first `depth` that are present.
  double log_gap(const Side& side, int depth) const {
    int last = depth - 1;
    while (last > 0 && side.size[last] == 0) --last;
    return last ? log32(std::abs(ticks(side.price[last], side.price[0])) / last) : 0;
  }

  // Size that arrived at a level's rank, less size that left. `sign` is +1 for bids and -1 for asks.
  static double inflow(const Side& now, const Side& before, int level, int sign) {
    const double size = now.size[level], old_size = before.size[level];
    if (size == 0 || old_size == 0 || now.price[level] == before.price[level]) return size - old_size;
    return (now.price[level] > before.price[level]) == (sign > 0) ? size : -old_size;
  }

  float* shape(const Levels& book, float* out) {
    double bid = 0, ask = 0;
    for (int i = 0; i < kLevels; ++i) {
      bid += book.bid.size[i];
      ask += book.ask.size[i];
      if (i < 3 || i == 4 || i == 9) *out++ = (bid - ask) / (bid + ask);
    }
    const double best_bid = book.bid.size[0], best_ask = book.ask.size[0], top = best_bid + best_ask;
    follow(top_depth_, top / 2, kSlow);
    follow(full_depth_, bid + ask, kSlow);
    const double bid_gap = log_gap(book.bid, 2), ask_gap = log_gap(book.ask, 2);

    *out++ = log32(best_bid / top_depth_) - log32(best_ask / top_depth_);
    *out++ = squash(spread(book) / 2 * (best_bid - best_ask) / top);
    *out++ = log32(spread(book));
    *out++ = ask_gap - bid_gap;
    *out++ = ask_gap + bid_gap;
    *out++ = log_gap(book.ask, kLevels) - log_gap(book.bid, kLevels);
    *out++ = log32(top / 2 / top_depth_);
    *out++ = log32((bid + ask) / full_depth_);
    return out;
  }

  float* flow(int64_t ts, const Levels& book, const Traded& traded, float* out) {
    constexpr int kBand[kLevels] = {0, 1, 2, 3, 3, 4, 4, 4, 4, 4};
    double order_flow[5] = {};
    for (int i = 0; i < kLevels; ++i) {
      order_flow[kBand[i]] += inflow(book.bid, previous_.bid, i, +1) - inflow(book.ask, previous_.ask, i, -1);
    }
    for (double& band : order_flow) *out++ = band = squash(band / top_depth_);

    const double trade_flow = squash((traded.buy_volume - traded.sell_volume) / top_depth_);
    const double moved =
        ticks(book.bid.price[0], previous_.bid.price[0]) + ticks(book.ask.price[0], previous_.ask.price[0]);
    mid_change_ = squash(moved / 2);
    volume_ = squash((traded.buy_volume + traded.sell_volume) / top_depth_);
    wait_us_ = double(uint64_t(ts) - uint64_t(previous_ts_)) / 1e3;
    quiet_events_ = moved == 0 ? quiet_events_ + 1 : 0;

    *out++ = trade_flow;
    *out++ = volume_;
    *out++ = log_1p(traded.count);
    *out++ = mid_change_;
    *out++ = squash(spread(book) - spread(previous_));
    *out++ = log_1p(wait_us_);
    *out++ = log_1p(quiet_events_);

    const double flows[3] = {mid_change_, order_flow[0], trade_flow};
    for (int kind = 0; kind < 3; ++kind) {
      for (int i = 0; i < 3; ++i) *out++ = memory_[kind][i] += (flows[kind] - memory_[kind][i]) / kMemories[i];
    }
    return out;
  }

  void regime(const Levels& book, float* out) {
    follow(fast_variance_, mid_change_ * mid_change_, kFast);
    follow(slow_variance_, mid_change_ * mid_change_, kSlow);
    follow(mean_spread_, spread(book), kSlow);
    follow(fast_wait_us_, wait_us_, kFast);
    follow(slow_wait_us_, wait_us_, kSlow);
    follow(mean_volume_, volume_, kMemories[2]);
    *out++ = std::sqrt(fast_variance_);
    *out++ = std::sqrt(slow_variance_);
    *out++ = log32(spread(book) / mean_spread_);
    *out++ = -log_1p(fast_wait_us_);
    *out++ = -log_1p(slow_wait_us_);
    *out++ = mean_volume_;
  }

  double tick_;
  Levels previous_ = {};
  int64_t previous_ts_ = 0;
  double quiet_events_ = 0;
  double mid_change_ = 0, volume_ = 0, wait_us_ = 0;  // of the current event
  double top_depth_ = 0, full_depth_ = 0, mean_spread_ = 0, mean_volume_ = 0;
  double fast_variance_ = 0, slow_variance_ = 0, fast_wait_us_ = 0, slow_wait_us_ = 0;
  double memory_[3][3] = {};
};

}  // namespace leadline

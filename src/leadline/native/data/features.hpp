// The features of books, of their levels and of bars, one event at a time. features/sets.py names them in this order.
//
// Each either changes sign or stays the same in the market's mirror image, where bids are asks and up is down. None
// depends on the price level or on the unit of size. A change to any value needs a new version in features/sets.py.
#pragma once

#include <algorithm>
#include <cmath>

#include "levels.hpp"

namespace leadline {

constexpr int kBookFeatures = 40, kLevelFeatures = 4 * kLevels, kBarFeatures = 24;
constexpr int kBookMidFeatures = 6, kBarMidFeatures = 1;  // which version 2 appends to each

// Features are float32, so their logarithms need no more digits than that. These are the bulk of their cost.
inline double log32(double x) { return x == 1 ? 0 : std::log(float(x)); }
inline double log_1p(double x) { return log32(1 + x); }
inline double symlog(double x) { return std::copysign(log_1p(std::abs(x)), x); }

// Counts a segment's events, so that its running means are not biased at the start.
class RunningMeans {
 protected:
  // Updates an exponential moving average, which is a plain mean until `window` events have passed.
  void update_mean(double& mean, double value, double window) const {
    mean += (value - mean) / std::min(events_, window);
  }

  double events_ = 0;
};

// What traded since the previous event. Trades with no side add to the count alone.
struct TradeTotals {
  double buy_volume, sell_volume, count;

  void operator+=(const TradeTotals& more) {
    *this = {buy_volume + more.buy_volume, sell_volume + more.sell_volume, count + more.count};
  }
};

template <typename Number>
class BookFeatures : RunningMeans {
  using Side = SideOf<Number>;
  using Levels = LevelsOf<Number>;

 public:
  // `ticks_per_unit` converts the books' prices to the ticks that the model was trained on.
  explicit BookFeatures(double ticks_per_unit = 1) : ticks_per_unit_(ticks_per_unit) {}

  void reset() { *this = BookFeatures(ticks_per_unit_); }

  void step(int64_t ts, const Levels& book, const TradeTotals& traded, float* out) {
    if (++events_ == 1) {
      previous_ = book;
      previous_ts_ = ts;
    }
    out = write_shape(book, out);
    out = write_flow(ts, book, traded, out);
    write_regime(book, out);
    previous_ = book;
    previous_ts_ = ts;
  }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_);
    previous_.visit(visitor);
    visitor(previous_ts_, events_since_move_, top_depth_, full_depth_, mean_spread_, mean_volume_, fast_variance_,
            slow_variance_, fast_wait_us_, slow_wait_us_, flow_means_);
  }

 private:
  static constexpr double kWindows[3] = {5, 30, 200};  // events
  static constexpr double kFast = 50, kSlow = 1000;

  double ticks(Number a, Number b) const { return (double(a) - double(b)) * ticks_per_unit_; }
  double spread(const Levels& book) const { return ticks(book.ask.price[0], book.bid.price[0]); }

  // Returns the log of the mean distance between neighbouring levels, over the first `depth` that are present.
  double log_gap(const Side& side, int depth) const {
    int last = depth - 1;
    while (last > 0 && side.size[last] == 0) --last;
    return last ? log32(std::abs(ticks(side.price[last], side.price[0])) / last) : 0;
  }

  // Returns the size that arrived at a level's rank, less the size that left. `sign` is +1 for bids and -1 for asks.
  static double inflow(const Side& now, const Side& previous, int level, int sign) {
    const double size = now.size[level], old_size = previous.size[level];
    if (size == 0 || old_size == 0 || now.price[level] == previous.price[level]) return size - old_size;
    return (now.price[level] > previous.price[level]) == (sign > 0) ? size : -old_size;
  }

  float* write_shape(const Levels& book, float* out) {
    double bid = 0, ask = 0;
    for (int i = 0; i < kLevels; ++i) {
      bid += book.bid.size[i];
      ask += book.ask.size[i];
      if (i < 3 || i == 4 || i == 9) *out++ = (bid - ask) / (bid + ask);
    }
    const double best_bid = book.bid.size[0], best_ask = book.ask.size[0], top = best_bid + best_ask;
    update_mean(top_depth_, top / 2, kSlow);
    update_mean(full_depth_, bid + ask, kSlow);
    const double bid_gap = log_gap(book.bid, 2), ask_gap = log_gap(book.ask, 2);

    *out++ = log32(best_bid / top_depth_) - log32(best_ask / top_depth_);
    *out++ = symlog(spread(book) / 2 * (best_bid - best_ask) / top);
    *out++ = log32(spread(book));
    *out++ = ask_gap - bid_gap;
    *out++ = ask_gap + bid_gap;
    *out++ = log_gap(book.ask, kLevels) - log_gap(book.bid, kLevels);
    *out++ = log32(top / 2 / top_depth_);
    *out++ = log32((bid + ask) / full_depth_);
    return out;
  }

  float* write_flow(int64_t ts, const Levels& book, const TradeTotals& traded, float* out) {
    constexpr int kBand[kLevels] = {0, 1, 2, 3, 3, 4, 4, 4, 4, 4};
    double order_flow[5] = {};
    for (int i = 0; i < kLevels; ++i) {
      order_flow[kBand[i]] += inflow(book.bid, previous_.bid, i, +1) - inflow(book.ask, previous_.ask, i, -1);
    }
    for (double& band : order_flow) *out++ = band = symlog(band / top_depth_);

    const double trade_flow = symlog((traded.buy_volume - traded.sell_volume) / top_depth_);
    const double moved =
        ticks(book.bid.price[0], previous_.bid.price[0]) + ticks(book.ask.price[0], previous_.ask.price[0]);
    mid_change_ = symlog(moved / 2);
    volume_ = symlog((traded.buy_volume + traded.sell_volume) / top_depth_);
    wait_us_ = double(uint64_t(ts) - uint64_t(previous_ts_)) / 1e3;
    events_since_move_ = moved == 0 ? events_since_move_ + 1 : 0;

    *out++ = trade_flow;
    *out++ = volume_;
    *out++ = log_1p(traded.count);
    *out++ = mid_change_;
    *out++ = symlog(spread(book) - spread(previous_));
    *out++ = log_1p(wait_us_);
    *out++ = log_1p(events_since_move_);

    const double flows[3] = {mid_change_, order_flow[0], trade_flow};
    for (int kind = 0; kind < 3; ++kind) {
      for (int i = 0; i < 3; ++i) *out++ = flow_means_[kind][i] += (flows[kind] - flow_means_[kind][i]) / kWindows[i];
    }
    return out;
  }

  void write_regime(const Levels& book, float* out) {
    update_mean(fast_variance_, mid_change_ * mid_change_, kFast);
    update_mean(slow_variance_, mid_change_ * mid_change_, kSlow);
    update_mean(mean_spread_, spread(book), kSlow);
    update_mean(fast_wait_us_, wait_us_, kFast);
    update_mean(slow_wait_us_, wait_us_, kSlow);
    update_mean(mean_volume_, volume_, kWindows[2]);
    *out++ = std::sqrt(fast_variance_);
    *out++ = std::sqrt(slow_variance_);
    *out++ = log32(spread(book) / mean_spread_);
    *out++ = -log_1p(fast_wait_us_);
    *out++ = -log_1p(slow_wait_us_);
    *out++ = mean_volume_;
  }

  double ticks_per_unit_;
  Levels previous_ = {};
  int64_t previous_ts_ = 0;
  double events_since_move_ = 0;
  double mid_change_ = 0, volume_ = 0, wait_us_ = 0;  // of the current event
  double top_depth_ = 0, full_depth_ = 0, mean_spread_ = 0, mean_volume_ = 0;
  double fast_variance_ = 0, slow_variance_ = 0, fast_wait_us_ = 0, slow_wait_us_ = 0;
  double flow_means_[3][3] = {};
};

// A book's returns over a few events, and the volatility of a book's mid or a bar's close.
class MidFeatures : RunningMeans {
 public:
  MidFeatures(bool is_book, double ticks_per_unit) : is_book_(is_book), ticks_per_unit_(ticks_per_unit) {}

  int width() const { return is_book_ ? kBookMidFeatures : kBarMidFeatures; }

  void reset() { *this = MidFeatures(is_book_, ticks_per_unit_); }

  void step(double mid, float* out) {
    if (++events_ == 1) std::fill_n(mids_, kKept, mid);
    const auto change_over = [&](int lag) { return (mid - mids_[uint8_t(next_ - lag) % kKept]) * ticks_per_unit_; };
    if (is_book_) {
      for (const int lag : {2, 3, 5, 10, 20}) *out++ = symlog(change_over(lag));
    }
    const double change = change_over(1);
    update_mean(fast_variance_, change * change, 50);
    update_mean(slow_variance_, change * change, 1000);
    // One more move of half a tick keeps it finite while the mid stands still.
    *out = log32((fast_variance_ + slow_variance_) / 2 + 0.25 / std::min(events_, 1000.0)) / 2;
    mids_[next_++ % kKept] = mid;
  }

  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_, mids_, next_, fast_variance_, slow_variance_);
  }

 private:
  static constexpr int kKept = 32;

  bool is_book_;
  double ticks_per_unit_, mids_[kKept] = {}, fast_variance_ = 0, slow_variance_ = 0;
  uint8_t next_ = 0;
};

// Each level gives the difference and the sum of its two sides, so that swapping bids and asks only changes signs.
class LevelFeatures : RunningMeans {
 public:
  explicit LevelFeatures(double ticks_per_unit = 1) : ticks_per_unit_(ticks_per_unit) {}

  void reset() { *this = LevelFeatures(ticks_per_unit_); }

  template <typename Number>
  void step(const LevelsOf<Number>& book, float* out) {
    const double mid = (double(book.bid.price[0]) + double(book.ask.price[0])) / 2;
    if (++events_ == 1) previous_mid_ = mid;
    update_mean(top_depth_, (double(book.bid.size[0]) + double(book.ask.size[0])) / 2, 1000);
    for (int i = 0; i < kLevels; ++i) {
      // Distances are from the previous mid, or a move of the whole book would not show.
      const double ask = book.ask.size[i] == 0 ? 0 : symlog((book.ask.price[i] - previous_mid_) * ticks_per_unit_);
      const double bid = book.bid.size[i] == 0 ? 0 : symlog((previous_mid_ - book.bid.price[i]) * ticks_per_unit_);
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
  double ticks_per_unit_, previous_mid_ = 0, top_depth_ = 0;
};

// Distances are in average true ranges, so the tick size does not matter.
class BarFeatures : RunningMeans {
 public:
  void reset() { *this = BarFeatures(); }

  template <typename Number>
  void step(int64_t ts, const BarOf<Number>& bar, float* out) {
    if (events_ == 0) {
      origin_ = bar.open;
      previous_ts_ = ts;
    }
    const double open = bar.open - origin_, high = bar.high - origin_, low = bar.low - origin_;
    const double close = bar.close - origin_, volume = bar.volume, previous = close_ago(1), range = high - low;
    ++events_;

    const double true_range = std::max(high, previous) - std::min(low, previous);
    update_mean(fast_range_, true_range, 14);
    update_mean(atr_, true_range, 100);
    update_mean(slow_range_, true_range, 1000);
    update_mean(fast_volume_, volume, 14);
    update_mean(slow_volume_, volume, 1000);
    const double wait = double(uint64_t(ts) - uint64_t(previous_ts_));
    update_mean(mean_wait_, wait, 1000);

    for (const int lag : {1, 2, 3, 5, 10, 20, 60, 240}) *out++ = in_atrs((close - close_ago(lag)) / std::sqrt(lag));
    const double imbalance = ratio((close - low) - (high - close), range);
    *out++ = imbalance;
    *out++ = in_atrs(close - open);
    *out++ = in_atrs(open - previous);
    *out++ = in_atrs((std::min(open, close) - low) - (high - std::max(open, close)));

    // Without volumes, the averages weigh all bars alike.
    const double weight = slow_volume_ > 0 ? volume : 1, typical = (high + low + close) / 3;
    const bool same_day = (ts - 1) / kDayNs == (previous_ts_ - 1) / kDayNs;
    const double decays[3] = {1 - 1.0 / 20, 1 - 1.0 / 200, double(same_day)};
    for (int i = 0; i < 3; ++i) {
      vwap_volume_[i] = vwap_volume_[i] * decays[i] + weight;
      vwap_turnover_[i] = vwap_turnover_[i] * decays[i] + weight * typical;
      *out++ = vwap_volume_[i] > 1e-9 ? in_atrs(close - vwap_turnover_[i] / vwap_volume_[i]) : 0;
    }
    const double relative_volume = log_1p(ratio(volume, slow_volume_));
    *out++ = pressure_[0] += (imbalance * relative_volume - pressure_[0]) / 5;
    *out++ = pressure_[1] += (imbalance * relative_volume - pressure_[1]) / 30;

    const double day_angle = 6.283185307179586 * double(ts % kDayNs) / kDayNs;
    *out++ = in_atrs(range);
    *out++ = log_1p(ratio(fast_range_, slow_range_));
    *out++ = relative_volume;
    *out++ = log_1p(ratio(fast_volume_, slow_volume_));
    *out++ = log_1p(ratio(wait, mean_wait_));
    *out++ = std::sin(day_angle);
    *out++ = std::cos(day_angle);

    closes_[++newest_] = close;
    previous_ts_ = ts;
  }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(events_, origin_, closes_, newest_, previous_ts_, fast_range_, atr_, slow_range_, fast_volume_,
            slow_volume_, mean_wait_, vwap_volume_, vwap_turnover_, pressure_);
  }

 private:
  static constexpr int64_t kDayNs = 86'400'000'000'000;

  static double ratio(double a, double b) { return b > 1e-9 ? a / b : 0; }
  double in_atrs(double distance) const { return symlog(ratio(distance, atr_)); }

  // Returns the close that many bars ago, or the segment's first open if the segment is shorter.
  double close_ago(int bars) const { return closes_[uint8_t(newest_ + 1 - bars)]; }

  double origin_ = 0, closes_[256] = {};
  uint8_t newest_ = 0;
  int64_t previous_ts_ = 0;
  double fast_range_ = 0, atr_ = 0, slow_range_ = 0, fast_volume_ = 0, slow_volume_ = 0, mean_wait_ = 0;
  double vwap_volume_[3] = {}, vwap_turnover_[3] = {}, pressure_[2] = {};
};

}  // namespace leadline

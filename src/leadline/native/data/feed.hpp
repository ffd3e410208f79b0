// One instrument's live feed: from raw updates, in the instrument's units, to a model's inputs. It never allocates.
#pragma once

#include <numeric>

#include "events.hpp"
#include "features.hpp"

namespace leadline {

// Checks a feed's first books for mistakes that would give wrong forecasts and no error.
struct SanityCheck {
  // forecast/live/stream.py words these in the same order.
  enum Warning : int { kOffGridPrice = 1, kCoarserTick = 2, kOtherDepth = 4, kNoTrades = 8, kTimeUnit = 16 };
  static constexpr int kEvents = 2000;

  // Of the training data: the most levels on a side, trades per event, and whether its times had dates.
  int trained_depth;
  double trained_trade_rate;
  bool trained_with_dates;
  int warnings = 0, events = 0, depth = 0;
  int64_t price_gcd = 0;  // in ticks
  bool saw_trade = false;

  void observe(int64_t ts, const LevelsOf<double>& book, const TradeTotals& traded) {
    if (events == kEvents) return;
    for (const SideOf<double>* side : {&book.bid, &book.ask}) {
      for (int i = 0; i < kLevels && side->size[i] > 0; ++i) {
        depth = std::max(depth, i + 1);
        if (price_gcd != 1) price_gcd = std::gcd(price_gcd, int64_t(side->price[i]));
      }
    }
    saw_trade |= traded.count > 0;
    if (++events < kEvents) return;
    if (price_gcd > 1) warnings |= kCoarserTick;
    if (2 * std::min(depth, trained_depth) <= std::max(depth, trained_depth)) warnings |= kOtherDepth;
    if (!saw_trade && trained_trade_rate * kEvents >= 20) warnings |= kNoTrades;
    // Today's date, counted in s, ms or µs.
    if (trained_with_dates && ts > 1'000'000'000 && ts < 10'000'000'000'000'000) warnings |= kTimeUnit;
  }
};

// A feed's waiting trades, as totals per update. Past its capacity, updates share the last entry and expire together.
class TradeTotalsQueue {
 public:
  using Trades = TradeTotals;

  void push(int64_t ts, const TradeTotals& traded) {
    if (traded.buy_volume + traded.sell_volume + traded.count == 0) return;
    if (size_ < kCapacity) totals_[size_++] = {};
    times_[size_ - 1] = ts;
    totals_[size_ - 1] += traded;
  }

  void expire(int64_t oldest_ts) {
    for (int i = 0, size = std::exchange(size_, 0); i < size; ++i) {
      const int64_t ts = std::exchange(times_[i], 0);  // saved states hold zeros in the unused entries
      const TradeTotals traded = std::exchange(totals_[i], {});
      if (ts >= oldest_ts) push(ts, traded);
    }
  }
  bool empty() const { return size_ == 0; }

  TradeTotals pop_all() {
    TradeTotals sum = {};
    for (int i = 0; i < size_; ++i) sum += totals_[i];
    for (; size_ > 0; --size_) times_[size_ - 1] = 0, totals_[size_ - 1] = {};
    return sum;
  }

  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(size_, times_);
    for (TradeTotals& traded : totals_) visitor(traded.buy_volume, traded.sell_volume, traded.count);
    size_ = std::clamp(size_, 0, kCapacity);
  }

 private:
  static constexpr int kCapacity = 64;
  int size_ = 0;
  int64_t times_[kCapacity] = {};
  TradeTotals totals_[kCapacity] = {};
};

class Feed {
 public:
  // `width` is the number of inputs. It tells bars, books and books with their levels apart, in either version.
  // `has_sizes` and `widens_locked` say how the run's own data was read.
  Feed(int width, double tick, double lot, int64_t gap_ns, const SanityCheck& check, bool has_sizes, bool widens_locked)
      : check(check),
        width_(width),
        tick_(tick),
        lot_(lot),
        has_sizes_(has_sizes),
        events_{gap_ns},
        mid_features_(!takes_bars(), 1) {
    events_.keeps_repeats = !has_sizes, events_.widen_locked_by = widens_locked;
  }

  SanityCheck check;

  int width() const { return width_; }
  bool takes_bars() const { return width_ < kBookFeatures; }
  bool has_known_width() const { return width_beyond_version_1() == 0 || has_mid_features(); }
  Status status() const { return status_; }
  const float* inputs() const { return inputs_; }  // of the last event

  void reset() { *this = Feed(width_, tick_, lot_, events_.gap_ns, check, has_sizes_, events_.widen_locked_by); }

  Status step(int64_t ts, const LevelsOf<double>& raw, const TradeTotals& raw_traded) {
    const TradeTotals traded = {lots(raw_traded.buy_volume), lots(raw_traded.sell_volume), raw_traded.count};
    if (ts < 0 || !is_size(traded.buy_volume) || !is_size(traded.sell_volume) || !is_size(traded.count)) {
      return status_ = kBadNumber;
    }
    LevelsOf<double> book;
    bool off_grid = false;
    const bool valid = convert(raw.bid, book.bid, off_grid) && convert(raw.ask, book.ask, off_grid);
    const auto outcome = events_.add_book(ts, valid ? &book : nullptr, traded);
    status_ = outcome.status;
    if (off_grid && status_ <= kUnchanged) check.warnings |= SanityCheck::kOffGridPrice;
    if (status_ == kFirst) book_features_.reset(), mid_features_.reset(), level_features_.reset();
    if (is_event(status_)) {
      book_features_.step(ts, book, outcome.trades, inputs_);
      if (has_mid_features()) mid_features_.step((book.bid.price[0] + book.ask.price[0]) / 2, inputs_ + kBookFeatures);
      if (has_levels()) level_features_.step(book, inputs_ + width_ - kLevelFeatures);
      check.observe(ts, book, outcome.trades);
    }
    return status_;
  }

  Status step(int64_t ts, const BarOf<double>& raw) {
    const BarOf<double> bar = {snap(raw.open / tick_), snap(raw.high / tick_), snap(raw.low / tick_),
                               snap(raw.close / tick_), lots(raw.volume)};
    const bool priced = is_price(bar.open) && is_price(bar.high) && is_price(bar.low) && is_price(bar.close);
    status_ = ts >= 0 && priced && is_size(bar.volume) ? events_.add_bar(ts, bar) : kBadNumber;
    if (status_ == kFirst) bar_features_.reset(), mid_features_.reset();
    if (is_event(status_)) bar_features_.step(ts, bar, inputs_);
    if (is_event(status_) && has_mid_features()) mid_features_.step(bar.close, inputs_ + kBarFeatures);
    return status_;
  }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(status_, events_.last_ts, events_.last_event_ts);
    if (has_mid_features()) mid_features_.visit(visitor);
    if (takes_bars()) return bar_features_.visit(visitor);
    events_.last_book.visit(visitor);
    events_.waiting.visit(visitor);
    book_features_.visit(visitor);
    level_features_.visit(visitor);
  }

 private:
  static constexpr double kMaxValue = 1e18, kMinSize = 1e-12;  // in ticks and lots; within these no feature overflows
  static constexpr double kStepsPerTick = 1 << 20;             // the resolution of a price between ticks

  bool has_levels() const { return width_ >= kBookFeatures + kLevelFeatures; }
  bool has_mid_features() const { return width_beyond_version_1() == mid_features_.width(); }
  int width_beyond_version_1() const {
    return width_ - (takes_bars() ? kBarFeatures : kBookFeatures + has_levels() * kLevelFeatures);
  }

  // Converts to ticks and lots. Returns false if a number is out of range.
  bool convert(const SideOf<double>& raw, SideOf<double>& side, bool& off_grid) const {
    for (int i = 0; i < kLevels; ++i) {
      const bool absent = raw.size[i] == 0 || (std::isnan(raw.size[i]) && std::isnan(raw.price[i]));
      side.price[i] = absent ? 0 : ticks(raw.price[i], off_grid);
      side.size[i] = absent ? 0 : has_sizes_ ? lots(raw.size[i]) : 1;
      if (!is_price(side.price[i]) || !is_size(side.size[i])) return false;
    }
    return true;
  }

  // Whether a trip through float32 can have made `exact` of `whole`.
  static bool is_near(double exact, double whole) { return std::abs(exact - whole) <= std::abs(exact) * 0x1p-23; }

  static double snap(double exact) {
    const double whole = std::rint(exact);
    return is_near(exact, whole) ? whole : exact;
  }

  // Adding 0 turns -0 into 0, since books compare as bytes.
  double ticks(double price, bool& off_grid) const {
    const double exact = price / tick_, whole = std::rint(exact);
    if (is_near(exact, whole)) return whole + 0.0;
    const double between = std::rint(exact * kStepsPerTick) / kStepsPerTick + 0.0;
    off_grid |= between != whole;
    return between;
  }

  double lots(double size) const { return snap(size / lot_); }

  static bool is_price(double value) { return std::abs(value) <= kMaxValue; }
  static bool is_size(double value) { return value == 0 || (value >= kMinSize && value <= kMaxValue); }

  int width_;
  double tick_, lot_;
  bool has_sizes_;
  Status status_ = kWaiting;
  EventBuilder<double, TradeTotalsQueue> events_;
  BookFeatures<double> book_features_;
  MidFeatures mid_features_;
  LevelFeatures level_features_;
  BarFeatures bar_features_;
  float inputs_[kBookFeatures + kBookMidFeatures + kLevelFeatures] = {};
};

}  // namespace leadline

// From raw live updates to a model's inputs, by the rules with which files become events (data/events.py).
#pragma once

#include "audit.hpp"
#include "bar_features.hpp"
#include "features.hpp"
#include "level_inputs.hpp"
#include "screening.hpp"
#include "waiting_trades.hpp"

namespace leadline {

// forecast/live/feed.py names these in the same order.
enum class Status : uint8_t {
  kWaiting,
  kFirst,
  kNew,
  kUnchanged,
  kOneSided,
  kOutOfOrder,
  kCrossed,
  kInconsistentBar,
  kBadNumber,
  kBackwards
};

inline bool is_event(Status status) { return status == Status::kFirst || status == Status::kNew; }

class Feed {
 public:
  // `width` is the number of inputs, and tells bars, books, and books with their levels apart.
  Feed(int width, double tick, double lot, int64_t gap_ns, const Audit& audit)
      : audit(audit), width_(width), tick_(tick), lot_(lot), gap_ns_(gap_ns) {}

  Audit audit;

  int width() const { return width_; }
  bool takes_bars() const { return width_ == kBarFeatures; }
  Status status() const { return status_; }
  const float* inputs() const { return inputs_; }  // of the last event

  void reset() { *this = Feed(width_, tick_, lot_, gap_ns_, audit); }

  // Both take the instrument's own units.
  Status step(int64_t ts, const LevelsOf<double>& book, const Traded& traded) {
    return status_ = take(ts, book, traded);
  }
  Status step(int64_t ts, const BarOf<double>& bar) { return status_ = take(ts, bar); }

  // Saved states hold these in this order.
  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(status_, last_ts_, last_event_ts_);
    if (takes_bars()) return bar_features_.visit(visitor);
    visitor(last_.bid.price, last_.bid.size, last_.ask.price, last_.ask.size);
    waiting_.visit(visitor);
    features_.visit(visitor);
    level_inputs_.visit(visitor);
  }

 private:
  // Within these, in ticks and lots, no feature overflows float32.
  static constexpr double kMost = 1e18, kLeastSize = 1e-12;
  static constexpr double kFinestPrice = 1 << 20;  // parts of a tick

  Status take(int64_t ts, const LevelsOf<double>& raw, const Traded& raw_traded) {
    const Traded traded = {lots(raw_traded.buy_volume), lots(raw_traded.sell_volume), raw_traded.count};
    if (ts < 0 || !is_size(traded.buy_volume) || !is_size(traded.sell_volume) || !is_size(traded.count)) {
      return Status::kBadNumber;
    }
    if (ts < last_ts_) return Status::kBackwards;
    waiting_.add(ts, traded);

    LevelsOf<double> book;
    bool stray = false;
    if (!convert(raw.bid, book.bid, stray) || !convert(raw.ask, book.ask, stray)) return Status::kBadNumber;
    const Verdict verdict = judge(book, last_);
    if (verdict == kOneSided) return Status::kOneSided;
    if (verdict == kOutOfOrder) return Status::kOutOfOrder;
    if (verdict == kCrossed) return Status::kCrossed;

    if (stray) audit.doubts |= kStrayPrice;
    const Traded due = waiting_.take(ts - gap_ns_);
    const bool same = verdict == kUnchanged && !any(due) && ts - last_ts_ <= gap_ns_;
    last_ts_ = ts, last_ = book;
    if (same) return Status::kUnchanged;
    const Status status = begin_event(ts);
    features_.step(ts, book, due, inputs_);
    if (width_ > kFeatures) level_inputs_.step(book, inputs_ + kFeatures);
    audit.see(ts, book, due);
    return status;
  }

  Status take(int64_t ts, const BarOf<double>& raw) {
    const BarOf<double> bar = {snapped(raw.open / tick_), snapped(raw.high / tick_), snapped(raw.low / tick_),
                               snapped(raw.close / tick_), lots(raw.volume)};
    const bool priced = is_price(bar.open) && is_price(bar.high) && is_price(bar.low) && is_price(bar.close);
    if (ts < 0 || !priced || !is_size(bar.volume)) return Status::kBadNumber;
    if (ts <= last_ts_) return Status::kBackwards;
    if (bar.high < std::max(bar.open, bar.close) || bar.low > std::min(bar.open, bar.close)) {
      return Status::kInconsistentBar;
    }
    last_ts_ = ts;
    const Status status = begin_event(ts);
    bar_features_.step(ts, bar, inputs_);
    return status;
  }

  Status begin_event(int64_t ts) {
    const bool first = last_event_ts_ < 0 || ts - last_event_ts_ > gap_ns_;
    last_event_ts_ = ts;
    if (first) features_.reset(), level_inputs_.reset(), bar_features_.reset();
    return first ? Status::kFirst : Status::kNew;
  }

  bool convert(const SideOf<double>& raw, SideOf<double>& side, bool& stray) const {
    for (int i = 0; i < kLevels; ++i) {
      const bool absent = raw.size[i] == 0 || (std::isnan(raw.size[i]) && std::isnan(raw.price[i]));
      side.price[i] = absent ? 0 : ticks(raw.price[i], stray);
      side.size[i] = absent ? 0 : lots(raw.size[i]);
      if (!is_price(side.price[i]) || !is_size(side.size[i])) return false;
    }
    return true;
  }

  // Undoes what a trip through float32 does to a whole number, and no more.
  static double snapped(double exact) {
    const double whole = std::rint(exact);
    return std::abs(exact - whole) <= std::min(std::abs(exact) * 0x1p-23, 0.25) ? whole : exact;
  }

  // Adding 0 turns -0 into 0, since books compare as bytes.
  double ticks(double price, bool& stray) const {
    const double count = std::rint(snapped(price / tick_) * kFinestPrice) / kFinestPrice + 0.0;
    stray |= count != std::rint(count);
    return count;
  }

  double lots(double size) const { return snapped(size / lot_); }

  static bool is_price(double value) { return std::abs(value) <= kMost; }
  static bool is_size(double value) { return value == 0 || (value >= kLeastSize && value <= kMost); }

  int width_;
  double tick_, lot_;
  int64_t gap_ns_;
  Status status_ = Status::kWaiting;
  int64_t last_ts_ = -1, last_event_ts_ = -1;
  LevelsOf<double> last_ = {};
  WaitingTrades waiting_;
  FeatureState<double> features_;
  LevelInputState level_inputs_;
  BarFeatureState bar_features_;
  float inputs_[kFeatures + kLevelInputs] = {};
};

}  // namespace leadline

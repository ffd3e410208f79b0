// Trades that came with no sound book, and wait for the next one.
#pragma once

#include "features.hpp"

namespace leadline {

inline bool any(const Traded& traded) { return traded.buy_volume + traded.sell_volume + traded.count > 0; }

class WaitingTrades {
 public:
  // Past the last place, trades share it, and then expire together.
  void add(int64_t ts, const Traded& traded) {
    if (!any(traded)) return;
    if (count_ < kPlaces) trades_[count_++] = {};
    times_[count_ - 1] = ts;
    accumulate(trades_[count_ - 1], traded);
  }

  // Empties the queue, and returns the sum of what is no older than `oldest_ts`.
  Traded take(int64_t oldest_ts) {
    Traded sum = {};
    for (int i = 0; i < count_; ++i) {
      if (times_[i] >= oldest_ts) accumulate(sum, trades_[i]);
      times_[i] = 0, trades_[i] = {};
    }
    count_ = 0;
    return sum;
  }

  template <typename Visitor>
  void visit(Visitor& visitor) {
    visitor(count_, times_);
    for (Traded& own : trades_) visitor(own.buy_volume, own.sell_volume, own.count);
    count_ = std::clamp(count_, 0, kPlaces);
  }

 private:
  static constexpr int kPlaces = 64;

  static void accumulate(Traded& sum, const Traded& more) {
    sum = {sum.buy_volume + more.buy_volume, sum.sell_volume + more.sell_volume, sum.count + more.count};
  }

  int count_ = 0;
  int64_t times_[kPlaces] = {};
  Traded trades_[kPlaces] = {};
};

}  // namespace leadline

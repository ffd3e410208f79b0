// The risk rules. They act on what the strategy has heard, and their exits travel and pay like any order.
#pragma once

#include "belief.hpp"
#include "orders.hpp"

namespace leadline::sim {

constexpr int64_t kNoCap = int64_t(1) << 53;
constexpr int64_t kAtrPeriods = 14;

// Wilder's mean of true ranges. A period opens at the last one's close, so a gap counts.
inline void widen_range(TrueRange& range, int64_t high, int64_t low) {
  range.high = most(range.high, high), range.low = least(range.low, low);
}

inline void finish_period(TrueRange& range, int64_t close) {
  range.periods = least(range.periods + 1, kAtrPeriods);
  range.mean += (double(range.high - range.low) - range.mean) / double(range.periods);
  range.high = range.low = close;
}

inline bool has_stop(const Desk& desk) {
  return desk.terms.trailing_stop > 0 && desk.account.range.periods && desk.account.belief.position;
}

// In half ticks: so many ATR, of at least a tick each, behind the best mid since entry. It only ever tightens.
inline int64_t stop_price(Desk& desk) {
  Belief& belief = desk.account.belief;
  const double ticks = desk.terms.trailing_stop * most(desk.account.range.mean / 2, 1.0);
  const int64_t down = whole(ticks), side = sign(belief.position);
  const int64_t stop = belief.best_mid - side * 2 * (down + (double(down) < ticks));
  if (!belief.has_stop || side * (stop - belief.stop) > 0) belief.stop = stop, belief.has_stop = true;
  return belief.stop;
}

inline int64_t margin_cap(const Terms& terms, double equity, int64_t mid) {
  const double a_lot = terms.margin * double(absolute(mid));
  if (a_lot <= 0 || (terms.position_limit && equity >= a_lot * double(terms.position_limit))) return kNoCap;
  return whole(equity / a_lot);
}

inline int64_t limit_and_kelly_cap(const Desk& desk) {
  const int64_t limit = desk.terms.position_limit;
  if (!limit) return kNoCap;
  return desk.terms.kelly ? most<int64_t>(1, whole(desk.account.belief.kelly * double(limit))) : limit;
}

inline void reduce_to(Desk& desk, int64_t now, int64_t lots, int64_t reason) {
  desk.account.quotes.settled = false;
  for (int i = 0; i < int(desk.account.working); ++i) cancel(desk, desk.orders[i], now);
  const int64_t position = desk.account.belief.position, side = -sign(position);
  send(desk, now, side, absolute(position) - lots - open_lots(desk, side), kMarket, 0, reason);
}

// After an exit, a strategy that still wants the same side must first change its mind.
inline void begin_exit(Account& account, Reason reason) {
  account.guard.exiting = reason;
  account.guard.barred_side = sign(account.belief.position);
}

constexpr int64_t kOverruled = -1;

// Returns the most lots that the strategy may hold, or kOverruled while a rule is in charge.
inline int64_t supervise(Desk& desk, int64_t now, int64_t mid) {
  const Terms& terms = desk.terms;
  Account& account = desk.account;
  Belief& belief = account.belief;
  Guard& guard = account.guard;

  const double profit = profit_at(belief, mid), equity = terms.equity + profit;
  guard.peak_profit = most(guard.peak_profit, profit);
  if (terms.breaker > 0 && guard.exiting != kBreaker &&
      guard.peak_profit - profit >= terms.breaker * (terms.equity + guard.peak_profit)) {
    begin_exit(account, kBreaker);
    guard.stopped_ts = now;
  }
  if (guard.exiting != kBreaker && !belief.position && !account.working) guard.exiting = kOwnChoice;

  if (const int64_t side = sign(belief.position); side && !guard.exiting) {
    if (side * (mid - belief.best_mid) > 0) belief.best_mid = mid;
    if (has_stop(desk) && side * (mid - stop_price(desk)) <= 0) {
      begin_exit(account, kTrailingStop);
    } else if (terms.hold_ns && now - belief.entered_ts >= terms.hold_ns) {
      begin_exit(account, kHoldingTime);
    }
  }
  if (guard.exiting) return reduce_to(desk, now, 0, guard.exiting), kOverruled;

  const int64_t affordable = margin_cap(terms, equity, mid);
  if (absolute(belief.position) > affordable) return reduce_to(desk, now, affordable, kMargin), kOverruled;
  return least(affordable, limit_and_kelly_cap(desk));
}

// Closes the position with no delay. `execute(order)` must fill all of it.
template <typename Execute>
void exit_at_once(Desk& desk, int64_t now, int64_t mid, Reason reason, const Execute& execute) {
  const int64_t position = desk.account.belief.position;
  if (!position) return;
  Order order = new_order(desk, now, -sign(position), absolute(position), kMarket, 0, reason);
  execute(order);
  believe(desk, order, now, mid);
}

}  // namespace leadline::sim

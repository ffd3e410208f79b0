// The risk rules. They act on the strategy's LocalState, and their exits travel and pay like any order.
#pragma once

#include "orders.hpp"

namespace leadline::sim {

constexpr int64_t kNoCap = int64_t(1) << 53;
constexpr int64_t kAtrPeriods = 14;

// The ATR is Wilder's mean of true ranges. A period opens at the last one's close, so a gap counts.
inline void widen_period(AverageTrueRange& atr, int64_t high, int64_t low) {
  atr.high = max(atr.high, high), atr.low = min(atr.low, low);
}

inline void finish_period(AverageTrueRange& atr, int64_t close) {
  atr.periods = min(atr.periods + 1, kAtrPeriods);
  atr.mean += (double(atr.high - atr.low) - atr.mean) / double(atr.periods);
  atr.high = atr.low = close;
}

inline bool has_stop(const StrategyContext& ctx) {
  return ctx.params.trailing_stop > 0 && ctx.account.atr.periods && ctx.account.local.position;
}

// Returns the stop in half ticks. It trails the best mid since entry by ATRs of at least a tick, and only tightens.
inline int64_t stop_price(StrategyContext& ctx) {
  LocalState& local = ctx.account.local;
  const double ticks = ctx.params.trailing_stop * max(ctx.account.atr.mean / 2, 1.0);
  const int64_t down = floor_count(ticks), side = sign(local.position);
  const int64_t stop = local.best_mid - side * 2 * (down + (double(down) < ticks));
  if (!local.has_stop || side * (stop - local.stop) > 0) local.stop = stop, local.has_stop = true;
  return local.stop;
}

inline int64_t margin_cap(const AccountParams& params, double equity, int64_t mid) {
  const double margin_per_lot = params.margin * absolute(lot_worth(params, double(mid)));
  if (margin_per_lot <= 0 || (params.position_limit && equity >= margin_per_lot * double(params.position_limit)))
    return kNoCap;
  return floor_count(equity / margin_per_lot);
}

inline int64_t limit_and_kelly_cap(const StrategyContext& ctx) {
  const int64_t limit = ctx.params.position_limit;
  if (!limit) return kNoCap;
  return ctx.params.kelly ? max<int64_t>(1, floor_count(ctx.account.local.kelly * double(limit))) : limit;
}

// Counts a size that `cap` has cut, under the tightest rule.
inline void count_cut(StrategyContext& ctx, int64_t cap) {
  Counts& counts = ctx.account.counts;
  const int64_t allowed = limit_and_kelly_cap(ctx);
  counts.cut_by_margin += cap < allowed;
  counts.cut_by_kelly += cap == allowed && cap != ctx.params.position_limit;
  counts.cut_by_limit += cap == allowed && cap == ctx.params.position_limit;
}

inline void reduce_to(StrategyContext& ctx, int64_t now, int64_t lots, int64_t reason) {
  ctx.account.quotes.up_to_date = false;
  for (int i = 0; i < int(ctx.account.working); ++i) cancel_order(ctx, ctx.orders[i], now);
  const int64_t position = ctx.account.local.position, side = -sign(position);
  send_order(ctx, now, side, absolute(position) - lots - open_lots(ctx, side), kMarket, 0, reason);
}

// After an exit, a strategy that still wants the same side is blocked until it wants another.
inline void begin_exit(Account& account, Reason reason) {
  account.risk.exiting = reason;
  account.risk.blocked_side = sign(account.local.position);
}

constexpr int64_t kRiskOverride = -1;

// Returns the most lots that the strategy may hold, or kRiskOverride while a rule is closing the position.
inline int64_t apply_risk_rules(StrategyContext& ctx, int64_t now, int64_t mid) {
  const AccountParams& params = ctx.params;
  Account& account = ctx.account;
  LocalState& local = account.local;
  RiskState& risk = account.risk;

  const double profit = known_profit(ctx, mid), equity = params.equity + profit;
  risk.peak_profit = max(risk.peak_profit, profit);
  if (params.breaker > 0 && risk.exiting != kBreaker &&
      risk.peak_profit - profit >= params.breaker * (params.equity + risk.peak_profit)) {
    begin_exit(account, kBreaker);
    risk.stopped_ts = now;
  }
  if (risk.exiting != kBreaker && !local.position && !account.working) risk.exiting = kByStrategy;

  if (const int64_t side = sign(local.position); side && !risk.exiting) {
    if (side * (mid - local.best_mid) > 0) local.best_mid = mid;
    if (has_stop(ctx) && side * (mid - stop_price(ctx)) <= 0) {
      begin_exit(account, kTrailingStop);
    } else if (params.hold_ns && now - local.entered_ts >= params.hold_ns) {
      begin_exit(account, kHoldingTime);
    }
  }
  if (risk.exiting) return reduce_to(ctx, now, 0, risk.exiting), kRiskOverride;

  const int64_t affordable = margin_cap(params, equity, mid);
  if (absolute(local.position) > affordable) return reduce_to(ctx, now, affordable, kMargin), kRiskOverride;
  return min(affordable, limit_and_kelly_cap(ctx));
}

// Returns until when the rules' answer `cap` holds, if the mid stays and no fill or funding comes.
inline int64_t cap_holds_until(const StrategyContext& ctx, int64_t cap) {
  const Account& account = ctx.account;
  if (cap == kRiskOverride) return -kNever;
  const bool is_timed = ctx.params.hold_ns && account.local.position;
  return min(account.atr.until_ts, is_timed ? account.local.entered_ts + ctx.params.hold_ns : kNever);
}

// Closes the position with no delay. `execute(order)` must fill all of it.
template <typename Execute>
inline void exit_at_once(StrategyContext& ctx, int64_t now, int64_t mid, Reason reason, const Execute& execute) {
  const int64_t position = ctx.account.local.position;
  if (!position) return;
  Order order = new_order(ctx, now, -sign(position), absolute(position), kMarket, 0, reason);
  execute(order);
  apply_report(ctx, order, now, mid);
}

}  // namespace leadline::sim

// How orders fill on bars. They are decided at a close and meet the next open, and every fill is known by its close.
#pragma once

#include "market.hpp"
#include "risk.hpp"

namespace leadline::sim {

// Returns how many lots may fill in a bar. The share is rounded up, so that any bar that traded offers one.
template <typename Number>
inline int64_t fillable_lots(const AccountParams& params, const Bar<Number>& bar) {
  if (params.volume_share <= 0 || bar.volume() < 0) return kNoCap;
  const double lots = params.volume_share * double(bar.volume());
  const int64_t whole = floor_count(lots);
  return whole + (lots - double(whole) > 1e-9);
}

// Returns how much of an order the bar can still fill, and takes that from it.
inline int64_t take_volume(StrategyContext& ctx, const Order& order) {
  const int64_t lots = min(order.leaves_qty, ctx.bar_lots);
  ctx.bar_lots -= lots, ctx.account.counts.cut_by_volume += lots < order.leaves_qty;
  return lots;
}

template <typename Number>
inline void cross_at(StrategyContext& ctx, Order& order, int64_t now, const Bar<Number>& bar, int64_t price) {
  fill(ctx, order, now, order.leaves_qty, price + order.side * bar.cost_to_cross(ctx.params), kTakerFill, price);
}

// An order whose limit reaches the open plus half the spread takes there, and pays the slippage up to its limit.
template <typename Number>
inline void arrive(StrategyContext& ctx, Order& order, int64_t now, const Bar<Number>& bar) {
  if (order.cancel_ts <= ctx.account.last_ts) return end_order(ctx, order, now);
  const int64_t limit_past_open = order.type == kMarket ? kNever : order.side * (2 * order.price - bar.open());
  if (limit_past_open > 0 && limit_past_open >= ctx.params.half_spread) {
    if (order.type == kPostOnly) return reject(ctx, order, now);
    const int64_t price = bar.open() + order.side * min(limit_past_open, bar.cost_to_cross(ctx.params));
    fill(ctx, order, now, take_volume(ctx, order), price, kTakerFill, bar.open());
  }
  rest_or_expire(ctx, order, now);
}

// A resting limit fills, at its price, only if the bar trades through it. A stop on the way there comes first.
template <typename Number>
inline void trade_through(StrategyContext& ctx, int64_t now, const Bar<Number>& bar, int64_t side) {
  for (int i = 0; i < int(ctx.account.working); ++i) {
    Order& order = ctx.orders[i];
    const int64_t price = 2 * order.price;
    if (order.status != kResting || order.side != side || !bar.reaches(order)) continue;
    if (has_stop(ctx) && sign(ctx.account.local.position) == side && side * (price - stop_price(ctx)) <= 0) return;
    if (const int64_t lots = take_volume(ctx, order)) {
      fill(ctx, order, now, lots, price, kMakerFill, price + side * ctx.params.half_spread);
      apply_report(ctx, order, now, price);
    }
  }
}

// The stop stands where the last close left it. A bar that opens beyond it fills it at the open.
template <typename Number>
inline void trigger_stop(StrategyContext& ctx, int64_t now, const Bar<Number>& bar) {
  if (!has_stop(ctx)) return;
  const int64_t side = sign(ctx.account.local.position), stop = stop_price(ctx);
  if (side * (bar.worst(side) - stop) > 0) return;
  const int64_t price = side * (bar.open() - stop) < 0 ? bar.open() : stop;
  end_all_orders(ctx, now);
  ctx.account.risk.blocked_side = side, ctx.account.intent.live = false;
  exit_at_once(ctx, now, price, kTrailingStop, [&](Order& order) { cross_at(ctx, order, now, bar, price); });
}

// The bar is taken to go against the position first, so a stop comes before a target.
template <typename Number>
inline void match_event(StrategyContext& ctx, int64_t now, const Bar<Number>& bar) {
  process_reports(ctx, now, bar.open());
  int64_t side = sign(ctx.account.local.position);
  if (!side) side = sign(2 * bar.open() - bar.low() - bar.high());  // the longer way from the open
  if (!side) side = bar.mid() < bar.open() ? -1 : +1;
  for (int turn = 0; turn < 2; ++turn, side = -side) {
    trade_through(ctx, now, bar, side);
    trigger_stop(ctx, now, bar);
  }
  if (ctx.account.local.entered_ts == now) ctx.account.local.entered_ts = ctx.account.last_ts;  // the bar's start
}

template <typename Number>
inline void fill_at_once(StrategyContext& ctx, Order& order, int64_t now, const Bar<Number>& bar) {
  cross_at(ctx, order, now, bar, bar.mid());
}

}  // namespace leadline::sim

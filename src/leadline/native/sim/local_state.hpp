// What the strategy knows of its account: fills, once their reports have arrived, and the round trips that they close.
#pragma once

#include "state.hpp"

namespace leadline::sim {

inline double profit_at(const LocalState& local, int64_t mid) {
  return (double(local.cash) + double(local.position) * double(mid)) - local.fees;
}

// Updates the Kelly fraction p - (1 - p) / b, from a prior of two wins and two losses, each pair worth a hundredth of
// the first equity.
inline void close_round_trip(LocalState& local, double profit, double equity) {
  const double gain = profit - local.profit_at_entry;
  local.profit_at_entry = profit;
  local.wins += gain > 0, local.won += max(gain, 0.0);
  local.losses += gain <= 0, local.lost += max(-gain, 0.0);
  const double wins = local.wins + 2, losses = local.losses + 2, p = wins / (wins + losses);
  const double b = ((local.won + 0.01 * equity) / wins) / ((local.lost + 0.01 * equity) / losses);
  local.kelly = p - (1 - p) / b;
}

inline void apply_report(StrategyContext& ctx, Order& order, int64_t now, int64_t mid) {
  LocalState& local = ctx.account.local;
  const ExecutionReport report = order.first_report;
  order.first_report = order.later_report, order.later_report = {};
  order.local_leaves_qty -= report.lots, ctx.account.quotes.up_to_date = false;

  const int64_t before = local.position;
  local.position += order.side * report.lots, local.cash -= order.side * report.value, local.fees += report.fee;
  if (sign(local.position) == sign(before)) return;
  local.entered_ts = now, local.best_mid = mid, local.has_stop = false;
  if (!before) return;
  // The lots that went past flat, and their share of the fee, belong to the next round trip.
  const double share = double(absolute(local.position)) / double(report.lots);
  const double reopened = double(order.side) * share * double(report.value) + share * report.fee;
  close_round_trip(local, (double(local.cash) + reopened) - local.fees, ctx.params.equity);
}

// Applies the reports that have arrived by `now`, and frees the slots of orders that are known to have ended.
inline void process_reports(StrategyContext& ctx, int64_t now, int64_t mid) {
  Account& account = ctx.account;
  if (account.next_report_ts > now) return;
  int kept = 0;
  account.next_report_ts = kNever, account.quotes.up_to_date = false;
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = ctx.orders[i];
    while (order.first_report.lots && order.first_report.ts <= now) apply_report(ctx, order, now, mid);
    if (order.end_known_ts <= now) continue;
    account.next_report_ts =
        min(account.next_report_ts, order.first_report.lots ? order.first_report.ts : order.end_known_ts);
    if (kept != i) ctx.orders[kept] = order;
    ++kept;
  }
  account.working = kept;
}

// The lots on one side that may still fill, as far as the strategy knows.
inline int64_t open_lots(const StrategyContext& ctx, int64_t side) {
  int64_t lots = 0;
  for (int i = 0; i < int(ctx.account.working); ++i) {
    if (ctx.orders[i].side == side) lots += ctx.orders[i].local_leaves_qty;
  }
  return lots;
}

}  // namespace leadline::sim

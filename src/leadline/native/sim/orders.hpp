// An order's life on any market: sent, delivered, filled or ended, and reported back into the strategy's LocalState.
#pragma once

#include "order_slots.hpp"
#include "performance.hpp"

namespace leadline::sim {

constexpr double kMaxSum = 0x1p61;

inline void record(StrategyContext& ctx, const JournalRow& row) {
  Journal& journal = ctx.journal;
  if (!journal.capacity || (row.kind != kFill && row.kind != kFunding && !journal.records_orders)) return;
  if (journal.count < journal.capacity) journal.rows[journal.count] = row;
  ++journal.count;
}

inline void record_order(StrategyContext& ctx, JournalKind kind, const Order& order, int64_t now, int64_t slot = -1) {
  record(ctx, {now, kind, order.id, order.side, order.local_leaves_qty, 2 * order.price, order.type, order.reason, 0,
               ctx.event, 0, order.queue_ahead, slot});
}

inline Order new_order(StrategyContext& ctx, int64_t now, int64_t side, int64_t lots, int64_t type, int64_t price,
                       int64_t reason, int64_t slot = -1) {
  Counts& counts = ctx.account.counts;
  Order order = {};
  ++counts.orders;
  order.id = ctx.account.next_table_row ? ctx.account.next_table_row : counts.orders;
  order.side = side, order.type = type, order.price = price, order.reason = reason;
  order.leaves_qty = order.local_leaves_qty = lots;
  order.arrival_ts = now + ctx.params.latency_ns;
  order.cancel_ts = order.end_known_ts = kNever;
  if (counts.ordered_lots > int64_t(kMaxSum)) {
    ctx.account.overflowed = true;
  } else {
    counts.ordered_lots += lots;
  }
  record_order(ctx, kOrderSent, order, now, slot);
  return order;
}

// With every slot taken, nothing is sent, and the strategy tries again at its next event.
inline Order* send_order(StrategyContext& ctx, int64_t now, int64_t side, int64_t lots, int64_t type, int64_t price,
                         int64_t reason = kByStrategy, int64_t slot = -1) {
  Account& account = ctx.account;
  if (lots <= 0 || account.working == ctx.slots) return nullptr;
  Order& order = ctx.orders[account.working++] = new_order(ctx, now, side, lots, type, price, reason, slot);
  account.next_message_ts = min(account.next_message_ts, order.arrival_ts);
  return &order;
}

inline void cancel_order(StrategyContext& ctx, Order& order, int64_t now) {
  if (order.cancel_ts != kNever || !may_rest(order)) return;
  order.cancel_ts = now + ctx.params.latency_ns;
  ctx.account.next_message_ts = min(ctx.account.next_message_ts, order.cancel_ts);
  record_order(ctx, kCancelSent, order, now);
  if (OrderSlot* slot = ctx.user.account ? slot_of(ctx.user, order) : nullptr) slot->cancelling |= !slot->unsent;
}

inline void end_order(StrategyContext& ctx, Order& order, int64_t now, JournalKind how = kOrderEnded) {
  if (order.status == kEnded) return;
  record_order(ctx, how, order, now);
  order.status = kEnded;
  order.end_known_ts = now + ctx.params.response_ns;
  ctx.account.next_report_ts = min(ctx.account.next_report_ts, order.end_known_ts);
}

inline void end_all_orders(StrategyContext& ctx, int64_t now) {
  for (int i = 0; i < int(ctx.account.working); ++i) end_order(ctx, ctx.orders[i], now);
}

// `price` and `mid` are in half ticks. A fill that could overflow a sum is not booked, and marks the account.
inline void fill(StrategyContext& ctx, Order& order, int64_t now, int64_t lots, int64_t price, Liquidity liquidity,
                 int64_t mid) {
  const AccountParams& params = ctx.params;
  ExchangeState& exchange = ctx.account.exchange;
  if (lots <= 0) return;
  exchange.sum_bound += double(lots) * (1 + double(absolute(price)));
  if (exchange.sum_bound > kMaxSum) {
    ctx.account.overflowed = true;
    return;
  }
  const int64_t value = lots * price;
  if (ctx.performance) count_fill(*ctx.performance, exchange.position, exchange.position + order.side * lots);
  exchange.position += order.side * lots, exchange.cash -= order.side * value;
  exchange.lots[liquidity] += lots, exchange.value[liquidity] += absolute(value), ++exchange.fills;
  record(ctx, {now, kFill, order.id, order.side, lots, price, liquidity, order.reason, mid, ctx.event});

  // While the first fill's report is on its way, later fills share one report, which is due with the last of them.
  const int64_t due = now + params.response_ns;
  ExecutionReport& report =
      !order.first_report.lots || order.first_report.ts == due ? order.first_report : order.later_report;
  report.ts = due, report.lots += lots, report.value += value;
  double worth = double(value);
  if (params.inverse) {
    worth = double(lots) * lot_worth(params, double(price));
    exchange.coin_cash -= double(order.side) * worth, exchange.coin_value[liquidity] -= worth;
    report.paid += double(order.side) * worth;
  }
  report.paid += params.fee_per_lot[liquidity] * double(lots) + params.fee_rate[liquidity] * absolute(worth);
  ctx.account.next_report_ts = min(ctx.account.next_report_ts, due);
  if ((order.leaves_qty -= lots) == 0) end_order(ctx, order, now);
}

// A long pays a positive rate on its notional value. `mark` is in half ticks.
inline void pay_funding(StrategyContext& ctx, int64_t now, double rate, double mark) {
  Account& account = ctx.account;
  const double paid = double(account.exchange.position) * rate * absolute(lot_worth(ctx.params, mark));
  account.exchange.funding += paid, account.local.paid += paid;
  ctx.shortcuts.forget_cap();
  if (ctx.performance) ctx.performance->is_marked = false;
  if (paid != 0) record(ctx, {now, kFunding, 0, 0, 0, 0, 0, 0, 0, ctx.event, paid});
}

// Whether the first of two orders on one side fills first: by price, and then by time.
inline bool has_priority(const Order& first, const Order& second) {
  if (first.price != second.price) return first.side * (first.price - second.price) > 0;
  return first.arrival_ts != second.arrival_ts ? first.arrival_ts < second.arrival_ts : first.id < second.id;
}

// Moves a newly resting order to its place among those of its side. A limit order may have waited for a later one.
inline void insert_by_priority(StrategyContext& ctx, int index) {
  Order* orders = ctx.orders;
  ctx.shortcuts.orders_watch = kAnyChange;
  const auto is_rival = [&](int i) { return orders[i].status == kResting && orders[i].side == orders[index].side; };
  int place = 0;
  while (place < index && !(is_rival(place) && has_priority(orders[index], orders[place]))) ++place;
  if (place == index && orders[index].type == kLimit) {
    place = int(ctx.account.working) - 1;
    while (place > index && !(is_rival(place) && has_priority(orders[place], orders[index]))) --place;
  }
  if (place == index) return;
  const Order moved = orders[index];
  for (const int step = place < index ? -1 : 1; index != place; index += step) orders[index] = orders[index + step];
  orders[place] = moved;
}

// Hands the exchange every order and cancel that arrives before `before_ts`, oldest first.
template <typename Arrive>
inline void deliver_messages(StrategyContext& ctx, int64_t before_ts, const Arrive& arrive) {
  Account& account = ctx.account;
  while (account.next_message_ts < before_ts) {
    int64_t due = kNever, oldest = 0;
    int next = 0;
    for (int i = 0; i < int(account.working); ++i) {
      const Order& order = ctx.orders[i];
      const int64_t arrival_ts = order.arrival_ts, cancel_ts = order.cancel_ts;
      const int64_t ts = int(order.status) == kInFlight  ? arrival_ts
                         : int(order.status) == kResting ? cancel_ts
                                                         : kNever;
      const int64_t id = order.id;
      if ((ts < due) | ((ts == due) & (id < oldest))) due = ts, oldest = id, next = i;
    }
    if ((account.next_message_ts = due) >= before_ts) return;
    Order& order = ctx.orders[next];
    if (order.status == kResting) {
      end_order(ctx, order, due);
    } else if (arrive(order), order.status == kResting) {
      record_order(ctx, kOrderRested, order, due);
      insert_by_priority(ctx, next);
    }
  }
}

// Called once an arriving order has taken what it can.
inline void rest_or_expire(StrategyContext& ctx, Order& order, int64_t now) {
  if (order.leaves_qty && may_rest(order)) {
    order.status = kResting;
  } else {
    end_order(ctx, order, now);
  }
}

inline void reject(StrategyContext& ctx, Order& order, int64_t now) {
  ++ctx.account.counts.rejected;
  end_order(ctx, order, now, kOrderRejected);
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
  ctx.shortcuts.forget_cap();

  const int64_t before = local.position, cost = ctx.params.inverse ? 0 : report.value;
  if (ctx.user.account) show_fill(ctx, order, report, before);
  local.position += order.side * report.lots, local.cash -= order.side * cost, local.paid += report.paid;
  if (sign(local.position) == sign(before)) return;
  local.entered_ts = now, local.best_mid = mid, local.has_stop = false;
  if (!before) return;
  // The lots that went past flat, and their share of the fee, belong to the next round trip.
  const double share = double(absolute(local.position)) / double(report.lots);
  const double reopened = double(order.side) * share * double(cost) + share * report.paid;
  close_round_trip(local, (double(local.cash) + reopened) - local.paid, ctx.params.equity);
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
    if (order.end_known_ts <= now) {
      if (ctx.user.account) show_end(ctx.user, order);
      continue;
    }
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

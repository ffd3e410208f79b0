// An order's life on any market: sent, delivered, filled or ended, and heard of.
#pragma once

#include "state.hpp"

namespace leadline::sim {

constexpr double kMostLoad = 0x1p61;

inline void write(Desk& desk, const JournalRow& row) {
  Journal& journal = desk.journal;
  if (!journal.capacity || (row.entry != kFill && !journal.keeps_orders)) return;
  if (journal.count < journal.capacity) journal.rows[journal.count] = row;
  ++journal.count;
}

inline Order new_order(Desk& desk, int64_t now, int64_t side, int64_t lots, int64_t type, int64_t price,
                       int64_t reason) {
  Counts& counts = desk.account.counts;
  Order order = {};
  order.id = ++counts.orders;
  order.side = side, order.type = type, order.price = price, order.reason = reason;
  order.left = order.believed_left = lots;
  order.arrival_ts = now + desk.terms.latency_ns;
  order.cancel_ts = order.end_known_ts = kNever;
  if (counts.ordered_lots > int64_t(kMostLoad)) {
    desk.account.overflowed = true;
  } else {
    counts.ordered_lots += lots;
  }
  write(desk, {now, kSent, order.id, side, lots, 2 * price, type, reason, 0, desk.event});
  return order;
}

// With every slot taken, nothing is sent, and the strategy tries again at its next event.
inline Order* send(Desk& desk, int64_t now, int64_t side, int64_t lots, int64_t type, int64_t price,
                   int64_t reason = kOwnChoice) {
  Account& account = desk.account;
  if (lots <= 0 || account.working == desk.slots) return nullptr;
  Order& order = desk.orders[account.working++] = new_order(desk, now, side, lots, type, price, reason);
  account.next_message_ts = least(account.next_message_ts, order.arrival_ts);
  return &order;
}

inline bool may_rest(const Order& order) { return order.type == kLimit || order.type == kPostOnly; }

inline void cancel(Desk& desk, Order& order, int64_t now) {
  if (order.cancel_ts != kNever || !may_rest(order)) return;
  order.cancel_ts = now + desk.terms.latency_ns;
  desk.account.next_message_ts = least(desk.account.next_message_ts, order.cancel_ts);
  write(desk, {now, kCancelSent, order.id, order.side, order.believed_left, 2 * order.price, order.type, kOwnChoice, 0,
               desk.event});
}

inline void end(Desk& desk, Order& order, int64_t now) {
  if (order.stage == kEnded) return;
  order.stage = kEnded;
  order.end_known_ts = now + desk.terms.response_ns;
  desk.account.next_news_ts = least(desk.account.next_news_ts, order.end_known_ts);
}

inline void end_all(Desk& desk, int64_t now) {
  for (int i = 0; i < int(desk.account.working); ++i) end(desk, desk.orders[i], now);
}

// `price` and `mid` are in half ticks. A fill that could overflow a sum is not booked, and spoils the account.
inline void fill(Desk& desk, Order& order, int64_t now, int64_t lots, int64_t price, Liquidity how, int64_t mid) {
  Ledger& ledger = desk.account.ledger;
  if (lots <= 0) return;
  ledger.load += double(lots) * (1 + double(absolute(price)));
  if (ledger.load > kMostLoad) {
    desk.account.overflowed = true;
    return;
  }
  const int64_t value = lots * price;
  ledger.position += order.side * lots, ledger.cash -= order.side * value;
  ledger.lots[how] += lots, ledger.value[how] += absolute(value), ++ledger.fills;
  write(desk, {now, kFill, order.id, order.side, lots, price, how, order.reason, mid, desk.event});

  // While an order's first fill is on its way, its later ones travel together, and arrive with the last of them.
  const int64_t due = now + desk.terms.response_ns;
  News& news = !order.first_news.lots || order.first_news.ts == due ? order.first_news : order.later_news;
  news.ts = due, news.lots += lots, news.value += value;
  news.fee += desk.terms.fee_per_lot[how] * double(lots) + desk.terms.fee_rate[how] * double(absolute(value));
  desk.account.next_news_ts = least(desk.account.next_news_ts, due);
  if ((order.left -= lots) == 0) end(desk, order, now);
}

// Moves a newly resting order before those of its side that have a worse price.
inline void give_priority(Desk& desk, int index) {
  Order* orders = desk.orders;
  const int64_t side = orders[index].side, price = orders[index].price;
  for (int i = 0; i < index; ++i) {
    if (orders[i].stage != kResting || orders[i].side != side || side * (price - orders[i].price) <= 0) continue;
    const Order moved = orders[index];
    for (int j = index; j > i; --j) orders[j] = orders[j - 1];
    orders[i] = moved;
    return;
  }
}

// Hands the exchange every order and cancel that arrives before `before_ts`, oldest first.
template <typename Arrive>
void deliver(Desk& desk, int64_t before_ts, const Arrive& arrive) {
  Account& account = desk.account;
  while (account.next_message_ts < before_ts) {
    int64_t due = kNever, oldest = 0;
    int next = 0;
    for (int i = 0; i < int(account.working); ++i) {
      const Order& order = desk.orders[i];
      const int64_t arrival_ts = order.arrival_ts, cancel_ts = order.cancel_ts;
      const int64_t ts = int(order.stage) == kInFlight ? arrival_ts : int(order.stage) == kResting ? cancel_ts : kNever;
      const int64_t id = order.id;
      if ((ts < due) | ((ts == due) & (id < oldest))) due = ts, oldest = id, next = i;
    }
    if ((account.next_message_ts = due) >= before_ts) return;
    Order& order = desk.orders[next];
    if (order.stage == kResting) {
      end(desk, order, due);
    } else if (arrive(order), order.stage == kResting) {
      give_priority(desk, next);
    }
  }
}

// After an arriving order has taken what it can.
inline void rest_or_expire(Desk& desk, Order& order, int64_t now) {
  if (order.left && may_rest(order)) {
    order.stage = kResting;
  } else {
    end(desk, order, now);
  }
}

inline void reject(Desk& desk, Order& order, int64_t now) {
  ++desk.account.counts.rejected;
  end(desk, order, now);
}

}  // namespace leadline::sim

// How orders fill on a book. Our own orders are not in it, and never meet each other.
#pragma once

#include "orders.hpp"
#include "queue.hpp"

namespace leadline::sim {

// What we took stays gone until that level's displayed size changes.
template <typename Number>
void restore_liquidity(Desk& desk, const Book<Number>& book) {
  Account& account = desk.account;
  int64_t kept = 0;
  for (int i = 0; i < int(account.used_levels); ++i) {
    Used used = desk.used[i];
    const int64_t shown = book.shown_at(used.side, used.price);
    used.out_of_sight = shown == kOutOfSight;
    if (shown == used.shown || used.out_of_sight) desk.used[kept++] = used;
  }
  account.used_levels = kept;
}

// The record of one visible level. There is a slot for each of those, so if all are taken, one is out of sight.
inline Used& used_at(Desk& desk, int64_t side, int64_t price, int64_t shown) {
  int64_t& count = desk.account.used_levels;
  int64_t spare = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (desk.used[i].side == side && desk.used[i].price == price) return desk.used[i];
    if (desk.used[i].out_of_sight) spare = i;
  }
  return desk.used[count < kUsedSlots ? count++ : spare] = {side, price, shown, 0, false};
}

// Shows `meet` each opposite level within the order's limit that has size left, for as long as it returns true.
// A market order's price is the most levels that it may take, or 0 for all.
template <typename Number, typename Meet>
void walk(Desk& desk, const Order& order, const Book<Number>& book, const Meet& meet) {
  const int64_t other = -order.side;
  for (int level = 0; level < kDepth && book.size(other, level); ++level) {
    const int64_t price = book.price(other, level);
    if (order.type == kMarket ? order.price && level >= order.price : order.side * (order.price - price) < 0) return;
    Used& used = used_at(desk, other, price, book.size(other, level));
    if (used.lots < used.shown && !meet(used)) return;
  }
}

// A taker pays each level's price. A resting order that the opposite quote has reached gets its own.
template <typename Number>
void take(Desk& desk, Order& order, int64_t now, const Book<Number>& book, Liquidity how, int64_t mid) {
  walk(desk, order, book, [&](Used& used) {
    const int64_t lots = least(order.left, used.shown - used.lots);
    used.lots += lots;
    fill(desk, order, now, lots, 2 * (how == kTaken ? used.price : order.price), how, mid);
    return order.left > 0;
  });
}

// An order meets the last book at or before its arrival.
template <typename Number>
void arrive(Desk& desk, Order& order, const Book<Number>& book) {
  const int64_t now = order.arrival_ts;
  if (order.type == kPostOnly) {
    bool crosses = false;
    walk(desk, order, book, [&](Used&) { return crosses = true, false; });
    if (crosses) return reject(desk, order, now);
  } else {
    take(desk, order, now, book, kTaken, book.mid());
  }
  rest_or_expire(desk, order, now);
  if (order.stage == kResting) join_queue(order, book.shown_at(order.side, order.price));
}

// While the feed shows no usable book, an order waits for the next one.
inline void wait_for_book(Desk& desk, Order& order, int64_t next_ts) {
  ++desk.account.counts.waited;
  if (order.cancel_ts < next_ts) return end(desk, order, order.cancel_ts);
  order.arrival_ts = next_ts;
}

// A trade at our price must first clear the queue, and one beyond it need not. Our orders share its size.
inline void meet_trade(Desk& desk, int64_t now, int64_t aggressor, int64_t price_nanos, int64_t size,
                       int64_t tick_nanos) {
  int64_t left = size;
  for (int i = 0; i < int(desk.account.working); ++i) {
    Order& order = desk.orders[i];
    if ((int(order.stage) != kResting) | (int(order.side) != -int(aggressor))) continue;
    const int64_t own_nanos = order.price * tick_nanos;
    if (order.side > 0 ? price_nanos > own_nanos : price_nanos < own_nanos) return;
    if (price_nanos == own_nanos) {
      order.traded = least(order.traded + size, most<int64_t>(order.shown, 0));
    } else {
      order.ahead = 0;
    }
    const int64_t lots = least(order.left, work_off_queue(order, left));
    fill(desk, order, now, lots, 2 * order.price, kMade, desk.account.last_mid);
    left -= lots;
  }
}

// An event's trades, and then its book.
template <typename Number>
void meet_event(Desk& desk, int64_t now, const Book<Number>& book, const Trades& trades) {
  Account& account = desk.account;
  if (account.used_levels) restore_liquidity(desk, book);
  if (!account.working) return;
  const int64_t best_bid = book.price(+1, 0), best_ask = book.price(-1, 0);
  for (int64_t i = trades.begin; i < trades.end; ++i) {
    meet_trade(desk, now, trades.side[i], trades.price_nanos[i], trades.size[i], trades.tick_nanos);
  }
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = desk.orders[i];
    const int side = int(order.side);
    const int64_t price = order.price;
    if (int(order.stage) != kResting) continue;
    follow_display(desk.terms, order, book.shown_at(side, price));
    if (side > 0 ? price >= best_ask : price <= best_bid) {
      take(desk, order, now, book, kMade, account.last_mid);
    }
  }
}

// For an exit that cannot wait. What the visible levels cannot take goes a tick beyond the last of them.
template <typename Number>
void fill_at_once(Desk& desk, Order& order, int64_t now, const Book<Number>& book) {
  take(desk, order, now, book, kTaken, book.mid());
  int last = 0;
  while (last + 1 < kDepth && book.size(-order.side, last + 1)) ++last;
  desk.account.counts.lots_beyond_book += order.left;
  fill(desk, order, now, order.left, 2 * (book.price(-order.side, last) + order.side), kTaken, book.mid());
}

}  // namespace leadline::sim

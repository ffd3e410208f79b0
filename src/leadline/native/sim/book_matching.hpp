// How orders fill on a book. Our own orders are not in it, and never meet each other.
#pragma once

#include "orders.hpp"
#include "queue_model.hpp"

namespace leadline::sim {

// What we took stays gone. Only size that is added can be taken again, and a fall comes from what we left.
template <typename Number>
inline void restore_liquidity(StrategyContext& ctx, const Book<Number>& book, int changes) {
  int64_t& count = ctx.account.consumed_levels;
  HiddenLevels& hidden = ctx.shortcuts.hidden;
  if (hidden.indices && changes & kPricesMoved &&
      ((book.displayed_far_from_touch(+1, hidden.best_bid) != kBeyondDepth) |
       (book.displayed_far_from_touch(-1, hidden.best_ask) != kBeyondDepth))) {
    hidden = {};
  }
  int watch = kPricesMoved;
  for (int left = ((1 << int(count)) - 1) & ~hidden.indices; left;) {
    const int i = highest_bit(left), earlier = (1 << i) - 1;
    left &= earlier;
    ConsumedLiquidity& consumed = ctx.consumed[i];
    if (changes & size_bit(consumed.price)) {
      const int64_t displayed = book.displayed_far_from_touch(consumed.side, consumed.price);
      consumed.beyond_depth = displayed == kBeyondDepth;
      if (!consumed.beyond_depth) consumed.displayed = displayed, consumed.lots = min(consumed.lots, displayed);
    }
    if (!consumed.lots) {
      --count;
      for (int later = i; later < int(count); ++later) ctx.consumed[later] = ctx.consumed[later + 1];
      hidden.indices = (hidden.indices & earlier) | (hidden.indices >> 1 & ~earlier);
    } else if (consumed.beyond_depth) {
      hidden.indices |= 1 << i;
      if (consumed.side > 0) hidden.best_bid = max(hidden.best_bid, consumed.price);
      if (consumed.side < 0) hidden.best_ask = min(hidden.best_ask, consumed.price);
    } else {
      watch |= size_bit(consumed.price);
    }
  }
  ctx.shortcuts.consumed_watch = watch;
}

// Finds or adds the record of a visible level. Each has a slot, so if all are taken, one holds a level that has gone.
inline ConsumedLiquidity& consumed_at(StrategyContext& ctx, int64_t side, int64_t price, int64_t displayed) {
  int64_t& count = ctx.account.consumed_levels;
  int64_t spare = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (ctx.consumed[i].side == side && ctx.consumed[i].price == price) return ctx.consumed[i];
    if (ctx.consumed[i].beyond_depth) spare = i;
  }
  const int64_t slot = count < kConsumedSlots ? count++ : spare;
  ctx.shortcuts.hidden.indices &= ~(1 << int(slot)), ctx.shortcuts.consumed_watch = kAnyChange;
  return ctx.consumed[slot] = {side, price, displayed, 0, false};
}

// Calls `visit` on each opposite level within the order's limit that has size left, for as long as it returns true.
// A market order's price is the most levels that it may take, or 0 for all.
template <typename Number, typename Visit>
inline void walk_book(StrategyContext& ctx, const Order& order, const Book<Number>& book, const Visit& visit) {
  const int64_t other = -order.side;
  for (int level = 0; level < kDepth && book.size(other, level); ++level) {
    const int64_t price = book.price(other, level);
    if (order.type == kMarket ? order.price && level >= order.price : order.side * (order.price - price) < 0) return;
    ConsumedLiquidity& consumed = consumed_at(ctx, other, price, book.size(other, level));
    if (consumed.lots < consumed.displayed && !visit(consumed)) return;
  }
}

// A taker pays each level's price. A resting order that the opposite quote has reached fills at its own price.
template <typename Number>
inline void take(StrategyContext& ctx, Order& order, int64_t now, const Book<Number>& book, Liquidity liquidity,
                 int64_t mid) {
  walk_book(ctx, order, book, [&](ConsumedLiquidity& consumed) {
    const int64_t lots = min(order.leaves_qty, consumed.displayed - consumed.lots);
    consumed.lots += lots;
    fill(ctx, order, now, lots, 2 * (liquidity == kTakerFill ? consumed.price : order.price), liquidity, mid);
    return order.leaves_qty > 0;
  });
}

// An order meets the last book at or before its arrival.
template <typename Number>
inline void arrive(StrategyContext& ctx, Order& order, const Book<Number>& book) {
  const int64_t now = order.arrival_ts;
  if (order.type == kPostOnly) {
    bool crosses = false;
    walk_book(ctx, order, book, [&](ConsumedLiquidity&) { return crosses = true, false; });
    if (crosses) return reject(ctx, order, now);
  } else {
    take(ctx, order, now, book, kTakerFill, book.mid());
  }
  rest_or_expire(ctx, order, now);
  if (order.status == kResting) join_queue(order, book.displayed_at(order.side, order.price));
}

template <typename Number>
inline bool would_take(const Order& order, const Book<Number>& book) {
  return order.type == kMarket ||
         (order.type != kPostOnly && order.side * (order.price - book.price(-order.side, 0)) >= 0);
}

inline void count_wait(StrategyContext& ctx, Order& order) {
  ctx.account.counts.waited_for_book += order.displayed != kBeyondDepth;
  order.displayed = kBeyondDepth;  // so that it is counted once
}

inline void wait_for_book(StrategyContext& ctx, Order& order, int64_t next_ts) {
  if (order.cancel_ts < next_ts) return end_order(ctx, order, order.cancel_ts);
  order.arrival_ts = next_ts;
}

// A trade at our price must first clear the queue, and one beyond it need not. Our orders share its size.
inline void match_trade(StrategyContext& ctx, int64_t now, int64_t aggressor, const Print& trade,
                        const Prints& prints) {
  const int64_t price_nanos = trade.price_nanos, size = trade.size;
  int64_t left = size;
  for (int i = 0; i < int(ctx.account.working); ++i) {
    Order& order = ctx.orders[i];
    if ((int(order.status) != kResting) | (int(order.side) != -int(aggressor))) continue;
    const int64_t order_nanos = order.price * prints.tick_nanos;
    if (order.side > 0 ? price_nanos > order_nanos : price_nanos < order_nanos) return;
    if (price_nanos == order_nanos) {
      order.traded = min(order.traded + size, max<int64_t>(order.displayed, 0));
      if (ctx.params.order_level) find_place_in_queue(order, trade, prints.matched);
    } else {
      order.queue_ahead = 0;
    }
    const int64_t lots = min(order.leaves_qty, deplete_queue(order, left));
    fill(ctx, order, now, lots, 2 * order.price, kMakerFill, ctx.account.last_mid);
    left -= lots;
  }
}

// A trade that names no aggressor was a buy if it printed above the last mid, and a sale if below.
inline int64_t aggressor_of(const Print& trade, int64_t tick_nanos, int64_t last_mid) {
  if (trade.side) return trade.side;
  const int64_t half = last_mid / 2, above = trade.price_nanos - half * tick_nanos;
  return sign(2 * double(above) - double((last_mid - 2 * half) * tick_nanos));
}

// Matches resting orders against an event's book. While the market is closed, quotes that reach them trade nothing.
template <typename Number>
inline void match_event(StrategyContext& ctx, int64_t now, const Book<Number>& book, int changes, bool is_closed) {
  Account& account = ctx.account;
  int& watch = ctx.shortcuts.orders_watch;
  if (changes & ctx.shortcuts.consumed_watch) restore_liquidity(ctx, book, changes);
  if (!(changes & watch)) return;
  watch = kPricesMoved;
  const int64_t best_bid = book.price(+1, 0), best_ask = book.price(-1, 0);
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = ctx.orders[i];
    const int side = int(order.side);
    const int64_t price = order.price;
    if (int(order.status) != kResting) continue;
    const uint64_t ticks_back = side > 0 ? best_bid - price : price - best_ask;  // in most books, its level
    const int level = ticks_back < kDepth ? int(ticks_back) : 0;
    const int64_t size = book.size(side, level);
    const bool is_found = (book.price(side, level) == price) & (size != 0);
    update_queue(ctx.params, order, is_found ? size : book.displayed_far_from_touch(side, price));
    watch |= size_bit(price);
    if (side > 0 ? price < best_ask : price > best_bid) continue;
    watch = kAnyChange;
    if (!is_closed) take(ctx, order, now, book, kMakerFill, account.last_mid);
  }
}

// Fills an exit that cannot wait. What the visible levels cannot take goes a tick beyond the last of them.
template <typename Number>
inline void fill_at_once(StrategyContext& ctx, Order& order, int64_t now, const Book<Number>& book) {
  take(ctx, order, now, book, kTakerFill, book.mid());
  int last = 0;
  while (last + 1 < kDepth && book.size(-order.side, last + 1)) ++last;
  ctx.account.counts.lots_beyond_book += order.leaves_qty;
  fill(ctx, order, now, order.leaves_qty, 2 * (book.price(-order.side, last) + order.side), kTakerFill, book.mid());
}

}  // namespace leadline::sim

// Calls a user's compiled function at an event, and sends the orders that it asked for.
//
// The function only writes to its slots and its takers, so it needs no way back into this code.
// trading/own_strategy/context.py is the other half.
#pragma once

#include "queue_model.hpp"
#include "risk.hpp"

#ifdef USER_SLOTS
extern "C" __device__ int64_t user_strategy(int64_t ts, double pnl, const void* row, const void* layout, void* account,
                                            void* slots, void* takers, const void* params, void* state);
#endif

namespace leadline::sim {

#ifndef __CUDACC_RTC__
// Converts counts of ticks or lots. Where the unit is exact in binary, a product gives the bits of the division.
template <int kCount, typename Number>
inline void to_units(const Number* counts, double nanos, double* out) {
  if (const double unit = nanos / 1e9; int64_t(nanos) % 1'953'125 == 0) {  // 5 to the 9th
    for (int i = 0; i < kCount; ++i) out[i] = double(counts[i]) * unit;
  } else {
    for (int i = 0; i < kCount; ++i) out[i] = double(counts[i]) * nanos / 1e9;
  }
}

// Writes the row that the function reads: the mid, the book or bar, and then `inputs`. An absent level has no price.
template <typename View>
inline void describe_event(const UserLayout& layout, const View& view, const double* inputs, double* row) {
  *row++ = price_of(layout, double(view.mid()) / 2);
  if constexpr (View::kIsBar) {
    to_units<4>(view.row, layout.tick_nanos, row);
    row[4] = quantity_of(layout, double(max<int64_t>(view.volume(), 0)));
  }
  for (int first = 0; !View::kIsBar && first < View::kWidth; first += 2 * kDepth) {
    const auto* sizes = view.row + first + kDepth;
    if (layout.reads_sizes) to_units<kDepth>(sizes, layout.lot_nanos, row + first + kDepth);
    to_units<kDepth>(view.row + first, layout.tick_nanos, row + first);
    for (int level = kDepth - 1; level >= 0 && !sizes[level]; --level) row[first + level] = NAN;
  }
  for (int i = 0; i < int(layout.inputs); ++i) row[View::kWidth + i] = inputs[i];
}
#endif

// An order that has not yet arrived would join behind all that is displayed. The feed shows no queue beyond its depth.
template <typename View>
inline void show_queues(StrategyContext& ctx, const View& view) {
  const UserContext& user = ctx.user;
  for (int i = 0; i < int(user.account->slots_used); ++i) {
    OrderSlot& slot = user.slots[i];
    if (!slot.open) continue;
    double ahead = kUnknownQueue;
    if constexpr (!View::kIsBar) {
      const Order* order = ctx.orders;
      while (order != ctx.orders + ctx.account.working && order->id != slot.order) ++order;
      if (order != ctx.orders + ctx.account.working && order->status != kInFlight) {
        ahead = order->queue_ahead;
      } else if (const int64_t displayed = view.displayed_at(slot.side, slot.price_ticks); displayed != kBeyondDepth) {
        ahead = double(displayed);
      }
    }
    slot.queue_ahead =
        ahead < kUnknownQueue / 2 ? quantity_of(*user.layout, ahead) : ahead * kUnknownQueue;  // infinity
  }
}

// Returns as many of the lots as the risk rules' cap allows, if every open order on that side were to fill too.
inline int64_t within_cap(StrategyContext& ctx, int64_t side, int64_t lots, int64_t cap) {
  if (cap == kNoCap) return lots;
  const int64_t room = cap - side * ctx.account.local.position - open_lots(ctx, side);
  if (room < lots) count_cut(ctx, cap);
  return min(lots, room);
}

// A function may ask for one order and then, at the same event, for the one that is working after all.
inline bool keep_if_same(const UserContext& user, OrderSlot& slot, const Order& order) {
  if (slot.unsent != kUnsent || order.price != slot.price_ticks || order.side != slot.side ||
      order.local_leaves_qty + slot.filled_lots != slot.lots) {
    return false;
  }
  slot.unsent = 0;
  slot.filled_qty = quantity_of(*user.layout, double(slot.filled_lots));
  slot.leaves_qty = quantity_of(*user.layout, double(order.local_leaves_qty));
  return true;
}

// Cancels go first, then takers, then limit orders. One that finds no room, or that the cap rules out, waits its turn.
inline void send_requests(StrategyContext& ctx, int64_t now, int64_t cap) {
  const UserContext& user = ctx.user;
  UserAccount& account = *user.account;
  const int64_t room = ctx.slots - 1;  // a risk rule's exit must always fit
  for (int i = 0; i < int(user.account->slots_used); ++i) {
    OrderSlot& slot = user.slots[i];
    for (int at = 0; slot.order && (slot.unsent | slot.cancelling) && at < int(ctx.account.working); ++at) {
      Order& order = ctx.orders[at];
      if (order.id == slot.order && !keep_if_same(user, slot, order)) cancel_order(ctx, order, now);
    }
    if (slot.unsent) slot.order = slot.filled_lots = 0;
    if (!slot.order && (slot.cancelling || cap == kRiskOverride)) close_slot(slot);
  }
  for (int i = 0; i < int(account.takers) && cap != kRiskOverride; ++i) {
    const TakerOrder& taker = user.takers[i];
    const int64_t lots = within_cap(ctx, taker.side, taker.lots, cap);
    if (ctx.account.working >= room) {
      ++account.dropped;
    } else if (const Order* order = send_order(ctx, now, taker.side, lots, taker.type, taker.price_ticks)) {
      add_pending(user, *order, lots);
    }
  }
  account.takers = account.has_requests = account.has_unsent = 0;
  for (int i = 0; i < int(user.account->slots_used); ++i) {
    OrderSlot& slot = user.slots[i];
    if (!slot.unsent) continue;
    const int64_t lots = within_cap(ctx, slot.side, slot.lots, cap);
    const bool has_room = ctx.account.working < room - kMaxTakers;
    account.delayed += !has_room;
    if (lots > 0 && has_room) {
      slot.order = send_order(ctx, now, slot.side, lots, slot.type, slot.price_ticks, kByStrategy, i)->id;
      slot.unsent = false, slot.leaves_qty = quantity_of(*user.layout, double(lots));
    }
    account.has_unsent |= slot.unsent != 0;
  }
  ctx.account.quotes.up_to_date = true, ctx.account.quotes.cap = cap;
}

template <typename View>
inline void run_user_strategy(StrategyContext& ctx, int64_t now, const View& view, int64_t cap) {
  const UserContext& user = ctx.user;
  UserAccount& account = *user.account;
  if (user.layout->reads_queue) show_queues(ctx, view);
  const double pnl = known_profit(ctx, view.mid()) * user.layout->cash_unit;
  account.failed = true;  // the function clears this as its last act
#ifndef USER_SLOTS
  const UserFunction user_strategy = user.function;
#endif
  user_strategy(now, pnl, user.row, user.layout, &account, user.slots, user.takers, user.params, user.state);
  const LastQuotes& last = ctx.account.quotes;
  if (account.failed) {
    account.failed_event = ctx.event;
  } else if (account.has_requests || (account.has_unsent && (!last.up_to_date || cap != last.cap))) {
    send_requests(ctx, now, cap);
  }
}

inline void close_all_slots(const UserContext& user) {
  for (int i = 0; i < int(user.account->slots_used); ++i) close_slot(user.slots[i]);
}

}  // namespace leadline::sim

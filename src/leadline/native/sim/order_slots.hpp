// Keeps what a user's strategy reads of its account in step with the execution reports.
#pragma once

#include "money.hpp"

namespace leadline::sim {

inline double quantity_of(const UserLayout& layout, double lots) { return lots * layout.lot_nanos / 1e9; }

inline double price_of(const UserLayout& layout, double ticks) { return ticks * layout.tick_nanos / 1e9; }

inline bool may_rest(const Order& order) { return order.type == kLimit || order.type == kPostOnly; }

// Returns null for an order that has been replaced, or that never had a slot.
inline OrderSlot* slot_of(const UserContext& user, const Order& order) {
  for (int i = 0; i < int(user.account->slots_used); ++i) {
    if (user.slots[i].order == order.id) return user.slots + i;
  }
  return nullptr;
}

inline void add_pending(const UserContext& user, const Order& order, int64_t lots) {
  if (may_rest(order) || order.reason != kByStrategy) return;
  user.account->pending_lots += order.side * lots;
  user.account->pending_qty = quantity_of(*user.layout, double(user.account->pending_lots));
}

// `before` is the known position without this report. An inverse contract's mean price is harmonic.
inline void show_fill(const StrategyContext& ctx, const Order& order, const ExecutionReport& report, int64_t before) {
  const UserContext& user = ctx.user;
  UserAccount& account = *user.account;
  const int64_t after = before + order.side * report.lots;
  const double worth = lot_worth(ctx.params, double(report.value) / double(report.lots));
  if (sign(after) != sign(before)) {
    account.entry_worth = worth;
  } else if (order.side == sign(after)) {
    account.entry_worth += (worth - account.entry_worth) * double(report.lots) / double(absolute(after));
  }
  account.entry_price =
      price_of(*user.layout, (ctx.params.inverse ? -1 / account.entry_worth : account.entry_worth) / 2);
  account.position = quantity_of(*user.layout, double(after));
  add_pending(user, order, -report.lots);
  if (OrderSlot* slot = slot_of(user, order)) {
    slot->filled_qty = quantity_of(*user.layout, double(slot->filled_lots += report.lots));
    slot->leaves_qty = quantity_of(*user.layout, double(order.local_leaves_qty));
  }
}

inline void close_slot(OrderSlot& slot) {
  slot.open = slot.cancelling = slot.unsent = slot.order = 0;
  slot.leaves_qty = slot.queue_ahead = 0;
}

inline void show_end(const UserContext& user, const Order& order) {
  add_pending(user, order, -order.local_leaves_qty);
  if (OrderSlot* slot = slot_of(user, order)) close_slot(*slot);
}

}  // namespace leadline::sim

// A table's resting orders that the market is far from. They wait in a heap for each side, and cost an event nothing.
//
// Parking changes no fill. A parked order's cancel takes effect when the order comes out again.
#pragma once

#include "orders.hpp"

namespace leadline::sim {

// A binary heap with the best order on top. The two follow an account's working orders in memory.
class ParkedOrders {
 public:
  ParkedOrders(StrategyContext& ctx, int64_t side)
      : heap_(ctx.orders + ctx.slots + (side < 0) * ctx.parked_slots),
        count_(side > 0 ? ctx.account.parked_bids : ctx.account.parked_asks) {}

  int64_t size() const { return count_; }
  const Order& best() const { return heap_[0]; }

  void push(const Order order) {
    int64_t at = count_++;
    for (; at && has_priority(order, heap_[(at - 1) / 2]); at = (at - 1) / 2) heap_[at] = heap_[(at - 1) / 2];
    heap_[at] = order;
  }

  void pop() {
    const Order last = heap_[--count_];
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < count_; at = child) {
      child += child + 1 < count_ && has_priority(heap_[child + 1], heap_[child]);
      if (!has_priority(heap_[child], last)) break;
      heap_[at] = heap_[child];
    }
    heap_[at] = last;
  }

  void drop_cancelled(int64_t before_ts) {
    const int64_t count = count_;
    count_ = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (heap_[i].cancel_ts >= before_ts) push(heap_[i]);
    }
  }

 private:
  Order* heap_;
  int64_t& count_;
};

// Parks the resting orders that `view` does not reach. Cancels before `before_ts` have arrived.
template <typename View>
inline void park_orders(StrategyContext& ctx, int64_t before_ts, const View& view) {
  int64_t kept = 0;
  for (int64_t i = 0; i < ctx.account.working; ++i) {
    const Order& order = ctx.orders[i];
    if (order.status == kResting && !order.first_report.lots && !view.reaches(order)) {
      ParkedOrders parked(ctx, order.side);
      if (parked.size() == ctx.parked_slots) parked.drop_cancelled(before_ts);
      if (parked.size() < ctx.parked_slots) {
        parked.push(order);
        continue;
      }
    }
    if (kept++ != i) ctx.orders[kept - 1] = order;
  }
  ctx.account.working = kept;
}

// Makes a side's orders work again, from the best on, for as long as `is_reached` holds.
template <typename IsReached>
inline void unpark_orders(StrategyContext& ctx, int64_t side, int64_t before_ts, const IsReached& is_reached) {
  Account& account = ctx.account;
  for (ParkedOrders parked(ctx, side); parked.size() && is_reached(parked.best()); parked.pop()) {
    if (parked.best().cancel_ts < before_ts) continue;
    if (account.working == ctx.slots) return;
    account.next_message_ts = min(account.next_message_ts, parked.best().cancel_ts);
    ctx.orders[account.working++] = parked.best();
    insert_by_priority(ctx, int(account.working) - 1);
  }
}

}  // namespace leadline::sim

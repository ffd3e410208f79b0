// How orders fill on bars. They are decided at a close and meet the next open, and every fill is known by its close.
#pragma once

#include "risk.hpp"
#include "tape.hpp"

namespace leadline::sim {

template <typename Number>
void cross_at(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar, int64_t price) {
  fill(desk, order, now, order.left, price + order.side * bar.cost_to_cross(desk.terms), kTaken, price);
}

// An order whose limit reaches the open plus half the spread takes there, and pays the slippage up to its limit.
template <typename Number>
void arrive(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar) {
  if (order.cancel_ts <= desk.account.last_ts) return end(desk, order, now);
  const int64_t reach = order.type == kMarket ? kNever : order.side * (2 * order.price - bar.open());
  if (reach > 0 && reach >= desk.terms.half_spread) {
    if (order.type == kPostOnly) return reject(desk, order, now);
    const int64_t price = bar.open() + order.side * least(reach, bar.cost_to_cross(desk.terms));
    fill(desk, order, now, order.left, price, kTaken, bar.open());
  }
  rest_or_expire(desk, order, now);
}

// A resting limit fills, at its price, only if the bar trades through it. A stop on the way there comes first.
template <typename Number>
void trade_through(Desk& desk, int64_t now, const Bar<Number>& bar, int64_t side) {
  for (int i = 0; i < int(desk.account.working); ++i) {
    Order& order = desk.orders[i];
    const int64_t price = 2 * order.price;
    if (order.stage != kResting || order.side != side || side * (price - bar.worst(side)) <= 0) continue;
    if (has_stop(desk) && sign(desk.account.belief.position) == side && side * (price - stop_price(desk)) <= 0) return;
    fill(desk, order, now, order.left, price, kMade, price + side * desk.terms.half_spread);
    believe(desk, order, now, price);
  }
}

// The stop stands where the last close left it. A bar that opens beyond it fills it at the open.
template <typename Number>
void touch_stop(Desk& desk, int64_t now, const Bar<Number>& bar) {
  if (!has_stop(desk)) return;
  const int64_t side = sign(desk.account.belief.position), stop = stop_price(desk);
  if (side * (bar.worst(side) - stop) > 0) return;
  const int64_t price = side * (bar.open() - stop) < 0 ? bar.open() : stop;
  end_all(desk, now);
  desk.account.guard.barred_side = side, desk.account.plan.live = false;
  exit_at_once(desk, now, price, kTrailingStop, [&](Order& order) { cross_at(desk, order, now, bar, price); });
}

// The bar is taken to go against the position first, so a stop comes before a target.
template <typename Number>
void meet_event(Desk& desk, int64_t now, const Bar<Number>& bar, const Trades&) {
  hear(desk, now, bar.open());
  int64_t side = sign(desk.account.belief.position);
  if (!side) side = sign(2 * bar.open() - bar.worst(+1) - bar.worst(-1));  // the longer way from the open
  if (!side) side = bar.mid() < bar.open() ? -1 : +1;
  for (int turn = 0; turn < 2; ++turn, side = -side) {
    trade_through(desk, now, bar, side);
    touch_stop(desk, now, bar);
  }
  if (desk.account.belief.entered_ts == now) desk.account.belief.entered_ts = desk.account.last_ts;  // the bar's start
}

template <typename Number>
void fill_at_once(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar) {
  cross_at(desk, order, now, bar, bar.mid());
}

}  // namespace leadline::sim

// How orders fill on bars. They are decided at a close and meet the next open, and every fill is known by its close.
#pragma once

#include "risk.hpp"
#include "tape.hpp"

namespace leadline::sim {

template <typename Number>
void cross_at(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar, int64_t price) {
  fill(desk, order, now, order.left, price + order.side * bar.cost_to_cross(desk.terms), kTaken, price);
}

// An order takes at the open, plus half the spread and the slippage, if its limit allows that.
template <typename Number>
void arrive(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar) {
  const int64_t margin = order.side * (2 * order.price - bar.open());
  if (order.type == kMarket || (margin > 0 && margin >= bar.cost_to_cross(desk.terms))) {
    if (order.type == kPostOnly) return reject(desk, order, now);
    cross_at(desk, order, now, bar, bar.open());
  }
  rest_or_expire(desk, order, now);
}

// A resting limit fills, at its price, only if the bar trades through it. A stop on the way there comes first.
template <typename Number>
void trade_through(Desk& desk, int64_t now, const Bar<Number>& bar, int64_t side) {
  for (int64_t i = 0; i < desk.account.working; ++i) {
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
  desk.account.guard.barred_side = side;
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
}

template <typename Number>
void fill_at_once(Desk& desk, Order& order, int64_t now, const Bar<Number>& bar) {
  cross_at(desk, order, now, bar, bar.mid());
}

}  // namespace leadline::sim

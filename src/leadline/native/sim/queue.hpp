// A resting order's place in the queue at its price.
#pragma once

#include "tape.hpp"

namespace leadline::sim {

constexpr double kUnknownQueue = 1e300;

// On arrival, all that is displayed is ahead. Out of sight, the order joins the back when its level appears.
inline void join_queue(Order& order, int64_t shown) {
  order.shown = shown, order.traded = 0;
  order.ahead = shown == kOutOfSight ? kUnknownQueue : double(shown);
}

// A trade at the price works off the queue. Returns its excess, in whole lots.
inline int64_t work_off_queue(Order& order, int64_t lots) {
  const double excess = double(lots) - order.ahead;
  order.ahead = most(-excess, 0.0);
  return whole(excess + 1e-9);  // a fractional queue may miss a whole number by rounding
}

inline double queue_weight(const Terms& terms, double lots) {
  if (!terms.queue_half_powers) return logarithm(1 + lots);
  double weight = terms.queue_half_powers % 2 ? sqrt(lots) : 1;
  for (int64_t i = 2; i <= terms.queue_half_powers; i += 2) weight *= lots;
  return weight;
}

// Never more is ahead than is displayed. In the probabilistic model, a fall that trades do not explain also comes
// from behind us only with the weight f(behind) / (f(behind) + f(ahead)). Out of sight, the queue is frozen.
inline void follow_display(const Terms& terms, Order& order, int64_t shown) {
  if (shown == order.shown || shown == kOutOfSight) return;
  const int64_t expected = order.shown - order.traded;
  if (terms.probabilistic && shown < expected && order.ahead > 0) {
    const double fall = double(expected - shown);
    const double ahead = queue_weight(terms, order.ahead);
    const double behind = queue_weight(terms, most(double(expected) - order.ahead, 0.0));
    if (ahead > 0) order.ahead = most(order.ahead - fall * (ahead / (ahead + behind)), 0.0);
  }
  order.ahead = least(order.ahead, double(shown));
  order.shown = shown, order.traded = 0;
}

}  // namespace leadline::sim

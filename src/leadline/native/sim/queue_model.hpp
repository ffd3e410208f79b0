// A resting order's place in the queue at its price.
#pragma once

#include "market.hpp"

namespace leadline::sim {

constexpr double kUnknownQueue = 1e300;

// All that is displayed on arrival is ahead. Beyond the visible depth, the order joins the back once its level shows.
inline void join_queue(Order& order, int64_t displayed) {
  order.displayed = displayed, order.traded = 0;
  order.queue_ahead = displayed == kBeyondDepth ? kUnknownQueue : double(displayed);
}

// Where a trade filled orders that came after ours, all that was ahead of ours is the rest of that trade.
inline void find_place_in_queue(Order& order, const Print& trade, const MatchedOrder* matched) {
  int64_t behind = 0;
  for (int64_t i = trade.match_start; i < trade.match_stop; ++i) {
    if (matched[i].priority_ts > order.arrival_ts) behind += matched[i].size;
  }
  if (behind) order.queue_ahead = min(order.queue_ahead, double(max<int64_t>(trade.size - behind, 0)));
}

// A trade at the price depletes the queue. Returns its excess, in whole lots.
inline int64_t deplete_queue(Order& order, int64_t lots) {
  const double excess = double(lots) - order.queue_ahead;
  order.queue_ahead = max(-excess, 0.0);
  return floor_count(excess + 1e-9);  // a fractional queue may miss a whole number by rounding
}

inline double queue_weight(const AccountParams& params, double lots) {
  if (!params.queue_half_powers) return logarithm(1 + lots);
  double weight = params.queue_half_powers % 2 ? sqrt(lots) : 1;
  for (int64_t i = 2; i <= params.queue_half_powers; i += 2) weight *= lots;
  return weight;
}

// The queue ahead never exceeds the displayed size. In the probabilistic model, a fall that trades do not explain comes
// from ahead of us with the weight f(ahead) / (f(ahead) + f(behind)). Beyond the visible depth, the queue is frozen.
inline void update_queue(const AccountParams& params, Order& order, int64_t displayed) {
  if (displayed == order.displayed || displayed == kBeyondDepth) return;
  const int64_t expected = order.displayed - order.traded;
  if (params.probabilistic && displayed < expected && order.queue_ahead > 0) {
    const double fall = double(expected - displayed);
    const double ahead = queue_weight(params, order.queue_ahead);
    const double behind = queue_weight(params, max(double(expected) - order.queue_ahead, 0.0));
    if (ahead > 0) order.queue_ahead = max(order.queue_ahead - fall * (ahead / (ahead + behind)), 0.0);
  }
  order.queue_ahead = min(order.queue_ahead, double(displayed));
  order.displayed = displayed, order.traded = 0;
}

}  // namespace leadline::sim

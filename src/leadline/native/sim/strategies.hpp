// The strategies. Each decides at an event, from that event and earlier ones, and within the cap that risk allows.
#pragma once

#include "risk.hpp"
#include "tape.hpp"

namespace leadline::sim {

// What an account is told at an event, besides the market.
struct Advice {
  Strategy strategy;
  double move;        // expected, in ticks
  int64_t target;     // or an agent's action
  int64_t outage_ts;  // from when the book before this one no longer stood, or kNever
};

// Takes a side once the signal passes `entry`, and keeps it until the signal falls under `exit`.
inline int64_t hold_or_switch(int64_t held, double signal, double entry, double exit, int64_t size) {
  if (signal != 0 && absolute(signal) > entry) return sign(signal) * size;
  return double(sign(held)) * signal < exit ? 0 : held;
}

// In ticks: the spread and two taker fees.
template <typename View>
double round_trip_cost(const Terms& terms, const View& view) {
  return double(view.cost_to_cross(terms)) + terms.fee_per_lot[kTaken] +
         terms.fee_rate[kTaken] * double(absolute(view.mid()));
}

// The mid, less the segment's volume-weighted price so far. Prices count from its first mid, to keep their digits.
template <typename View>
double above_vwap(Memory& memory, const View& view, const Trades& trades) {
  const auto add = [&](double lots, double price) { memory.volume += lots, memory.turnover += lots * price; };
  if constexpr (View::kIsBar) {
    add(double(view.volume()), double(view.worst(+1) + view.worst(-1) + view.mid() - 3 * memory.first_mid) / 3);
  }
  for (int64_t i = trades.begin; i < trades.end; ++i) {
    const int64_t ticks = trades.price_nanos[i] / trades.tick_nanos, rest = trades.price_nanos[i] % trades.tick_nanos;
    add(double(trades.size[i]), double(2 * ticks - memory.first_mid) + 2 * double(rest) / double(trades.tick_nanos));
  }
  return memory.volume > 0 ? double(view.mid() - memory.first_mid) - memory.turnover / memory.volume : 0;
}

// The scripted rules act when the mid is `band` times as far from its reference as it usually is.
template <typename View>
int64_t scripted_target(Desk& desk, Strategy strategy, const View& view, const Trades& trades) {
  const Terms& terms = desk.terms;
  Memory& memory = desk.account.memory;
  const double rate = 1 / double(least(memory.events + 1, terms.lookback));
  memory.deviation = strategy == kVwap ? above_vwap(memory, view, trades)
                                       : (memory.deviation + double(view.mid() - desk.account.last_mid)) * (1 - rate);
  memory.usual_deviation += rate * (absolute(memory.deviation) - memory.usual_deviation);
  if (memory.events < terms.lookback) return 0;
  const double signal = strategy == kMomentum ? memory.deviation : -memory.deviation;
  return hold_or_switch(memory.target, signal, terms.band * memory.usual_deviation, 0, terms.size);
}

template <typename View>
int64_t choose_target(Desk& desk, int64_t now, const View& view, const Trades& trades, const Advice& advice) {
  const Terms& terms = desk.terms;
  const Memory& memory = desk.account.memory;
  switch (advice.strategy) {
    case kTaker:  // an entry that missed is not chased once the signal has faded
      return hold_or_switch(desk.account.belief.position, advice.move, round_trip_cost(terms, view) + terms.threshold,
                            terms.exit_threshold, terms.size);
    case kRandom:
      if (memory.events % terms.lookback) return memory.target;
      return (int64_t(scrambled(scrambled(terms.seed + 0x9e3779b97f4a7c15) + now + memory.events) % 3) - 1) *
             terms.size;
    case kMomentum:
    case kReversion:
    case kVwap:
      return scripted_target(desk, advice.strategy, view, trades);
    case kHold:
      return terms.size;
    default:
      return advice.target;
  }
}

// One order at a time. On a book the taker enters with an IOC at the touch that it saw; all else is a market order.
template <typename View>
void pursue(Desk& desk, int64_t now, const View& view, int64_t target, int64_t cap, bool at_touch) {
  Account& account = desk.account;
  if (account.guard.barred_side) target = 0, ++account.counts.barred;
  if (absolute(target) > cap) target = sign(target) * cap, ++account.counts.capped;
  const int64_t position = account.belief.position, side = sign(target - position);
  if (!side || account.working) return;
  if (!View::kIsBar && at_touch && side * position >= 0) {
    send(desk, now, side, absolute(target - position), kIoc, view.touch(-side, desk.terms));
  } else {
    send(desk, now, side, absolute(target - position), kMarket, 0);
  }
}

constexpr int64_t kNoQuote = kNever;

inline void keep_quote(Desk& desk, int64_t now, int64_t side, int64_t price, int64_t cap) {
  int64_t open = 0;
  int orders = 0;
  bool stands = false;
  for (int i = 0; i < int(desk.account.working); ++i) {
    Order& order = desk.orders[i];
    if (int(order.side) != int(side)) continue;
    if (order.price != price) cancel(desk, order, now);
    stands |= order.cancel_ts == kNever;
    open += order.believed_left, ++orders;
  }
  if (price != kNoQuote && !stands && orders < 2) {
    send(desk, now, side, least(desk.terms.size, cap - side * desk.account.belief.position - open), kPostOnly, price);
  }
}

// A post-only quote a side, at the touch. The forecast and the inventory move one back, and the forecast can pull it.
template <typename View>
void quote(Desk& desk, int64_t now, const View& view, double move, int64_t cap) {
  constexpr double kFarthestTicks = 1000;
  const Terms& terms = desk.terms;
  const double lean =
      terms.skew * move - terms.inventory_skew * (double(desk.account.belief.position) * terms.per_size);
  const int64_t back = whole(least(absolute(lean), kFarthestTicks) + 0.5);
  const bool pulled = absolute(move) > terms.pull;
  const int64_t bid = pulled && move < 0 ? kNoQuote : view.touch(+1, terms) - (lean < 0 ? back : 0);
  const int64_t ask = pulled && move > 0 ? kNoQuote : view.touch(-1, terms) + (lean > 0 ? back : 0);
  desk.account.counts.capped += terms.size > cap;
  Quotes& last = desk.account.quotes;
  if (!last.settled || bid != last.bid || cap != last.cap) keep_quote(desk, now, +1, bid, cap);
  if (!last.settled || ask != last.ask || cap != last.cap) keep_quote(desk, now, -1, ask, cap);
  last = {true, bid, ask, cap};
}

// A paper account's Sharpe ratio so far, from the first event of each interval.
inline void sample_return(Returns& returns, int64_t now, int64_t sample_ns, double profit) {
  if (now < returns.until_ts) return;
  const double change = profit - returns.last_profit;
  returns.until_ts = (now / sample_ns + 1) * sample_ns, returns.last_profit = profit;
  returns.count += 1, returns.sum += change, returns.squares += change * change;
  const double mean = returns.sum / returns.count, variance = returns.squares / returns.count - mean * mean;
  returns.sharpe = variance > 0 ? mean / sqrt(variance) : 0;
}

// The members' targets, weighted by their Sharpe ratios where those are positive, to the nearest lot.
inline int64_t blended_target(const Account* members, int64_t count) {
  double sum = 0, weights = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double weight = most(members[i].returns.sharpe, 0.0);
    sum += weight * double(members[i].memory.target), weights += weight;
  }
  return weights > 0 ? sign(sum) * whole(absolute(sum) / weights + 0.5) : 0;
}

}  // namespace leadline::sim

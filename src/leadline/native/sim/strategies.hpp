// The strategies. Each decides at an event, from that event and earlier ones, and within the cap that risk allows.
#pragma once

#include "market.hpp"
#include "risk.hpp"

namespace leadline::sim {

// What a strategy is told at an event, besides the market.
struct StrategyInput {
  Strategy strategy;
  double move;               // expected, in ticks
  int64_t target;            // a position in lots, or an agent's action
  int64_t outage_ts;         // when the previous book stopped being usable, or kNever
  int changes = kAnyChange;  // from that book
};

// Takes a side once the signal passes `entry`, and keeps it until the signal falls under `exit`.
inline int64_t hold_or_switch(int64_t held, double signal, double entry, double exit, int64_t size) {
  if (signal != 0 && absolute(signal) > entry) return sign(signal) * size;
  return double(sign(held)) * signal < exit ? 0 : held;
}

// The spread and two taker fees, in ticks. One way in half ticks equals a round trip in ticks.
template <typename View>
inline double round_trip_cost(const AccountParams& params, const View& view) {
  return double(view.cost_to_cross(params)) + params.fee_per_lot[kTakerFill] / half_tick_worth(params, view.mid()) +
         params.fee_rate[kTakerFill] * double(absolute(view.mid()));
}

// Returns the mid less the segment's volume-weighted price so far. Prices count from its first mid, to keep their
// digits.
template <typename View>
inline double above_vwap(StrategyState& state, const View& view, const Prints& prints) {
  const auto add = [&](double lots, double price) { state.volume += lots, state.turnover += lots * price; };
  if constexpr (View::kIsBar) {
    add(double(max<int64_t>(view.volume(), 0)),
        double(view.low() + view.high() + view.mid() - 3 * state.first_mid) / 3);
  }
  for (const Print* trade = prints.begin; trade != prints.end; ++trade) {
    const int64_t ticks = trade->price_nanos / prints.tick_nanos, rest = trade->price_nanos % prints.tick_nanos;
    add(double(trade->size), double(2 * ticks - state.first_mid) + 2 * double(rest) / double(prints.tick_nanos));
  }
  return state.volume > 0 ? double(view.mid() - state.first_mid) - state.turnover / state.volume : 0;
}

// The scripted rules act when the mid is `band` times as far from its reference as it usually is.
template <typename View>
inline int64_t scripted_target(StrategyContext& ctx, Strategy strategy, const View& view, const Prints& prints) {
  const AccountParams& params = ctx.params;
  StrategyState& state = ctx.account.strategy_state;
  const double rate = 1 / double(min(state.events + 1, params.lookback));
  state.deviation = strategy == kVwap ? above_vwap(state, view, prints)
                                      : (state.deviation + double(view.mid() - ctx.account.last_mid)) * (1 - rate);
  state.mean_deviation += rate * (absolute(state.deviation) - state.mean_deviation);
  if (state.events < params.lookback) return 0;
  const double signal = strategy == kMomentum ? state.deviation : -state.deviation;
  return hold_or_switch(state.target, signal, params.band * state.mean_deviation, 0, params.size);
}

template <typename View>
inline int64_t choose_target(StrategyContext& ctx, int64_t now, const View& view, const Prints& prints,
                             const StrategyInput& input) {
  const AccountParams& params = ctx.params;
  const StrategyState& state = ctx.account.strategy_state;
  switch (input.strategy) {
    case kTaker:  // an entry that missed is not chased once the signal has faded
      return hold_or_switch(ctx.account.local.position, input.move, round_trip_cost(params, view) + params.threshold,
                            params.exit_threshold, params.size);
    case kRandom:
      if (state.events % params.lookback) return state.target;
      return (int64_t(splitmix64(splitmix64(params.seed + 0x9e3779b97f4a7c15) + now + state.events) % 3) - 1) *
             params.size;
    case kMomentum:
    case kMeanReversion:
    case kVwap:
      return scripted_target(ctx, input.strategy, view, prints);
    case kBuyAndHold:
      return params.size;
    default:
      return input.target;
  }
}

// One order at a time. On a book the taker enters with an IOC at the touch that it saw; all else is a market order.
template <typename View>
inline void trade_to_target(StrategyContext& ctx, int64_t now, const View& view, int64_t target, int64_t cap,
                            bool at_touch) {
  Account& account = ctx.account;
  if (account.risk.blocked_side) target = 0, ++account.counts.blocked;
  if (absolute(target) > cap) target = sign(target) * cap, count_cut(ctx, cap);
  const int64_t position = account.local.position, side = sign(target - position);
  if (!side || account.working) return;
  if (!View::kIsBar && at_touch && side * position >= 0) {
    send_order(ctx, now, side, absolute(target - position), kIoc, view.touch(-side, ctx.params));
  } else {
    send_order(ctx, now, side, absolute(target - position), kMarket, 0);
  }
}

// Updates an ensemble member's Sharpe ratio, from the first event of each interval.
inline void sample_return(ReturnStats& returns, int64_t now, int64_t sample_ns, double profit) {
  if (now < returns.until_ts) return;
  const double change = profit - returns.last_profit;
  returns.until_ts = (now / sample_ns + 1) * sample_ns, returns.last_profit = profit;
  returns.count += 1, returns.sum += change, returns.squares += change * change;
  const double mean = returns.sum / returns.count, variance = returns.squares / returns.count - mean * mean;
  returns.sharpe = variance > 0 ? mean / sqrt(variance) : 0;
}

// The members' targets, weighted by their Sharpe ratios where those are positive, to the nearest lot.
inline int64_t ensemble_target(const Account* members, int64_t count) {
  double sum = 0, weights = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double weight = max(members[i].returns.sharpe, 0.0);
    sum += weight * double(members[i].strategy_state.target), weights += weight;
  }
  return weights > 0 ? sign(sum) * floor_count(absolute(sum) / weights + 0.5) : 0;
}

}  // namespace leadline::sim

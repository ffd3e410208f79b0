// What positions are worth and what they pay, for linear and inverse contracts.
//
// A linear contract's cash unit is half a tick on one lot. An inverse contract's is the coin that one lot would be
// worth at a price of half a tick. trading/contract.py converts both to money.
#pragma once

#include "state.hpp"

namespace leadline::sim {

// What a long lot is worth at this price in half ticks, up to a constant. Its size is the lot's notional value.
inline double lot_worth(const AccountParams& params, double price) {
  return params.inverse ? -1 / max(price, 1.0) : price;
}

// What a long lot gains from half a tick, near this price.
inline double half_tick_worth(const AccountParams& params, int64_t price) {
  return params.inverse ? 1 / max(double(price) * double(price), 1.0) : 1;
}

inline double known_profit(const StrategyContext& ctx, int64_t mid) {
  const LocalState& local = ctx.account.local;
  return (double(local.cash) + double(local.position) * lot_worth(ctx.params, double(mid))) - local.paid;
}

inline double true_profit(const StrategyContext& ctx, int64_t mid) {
  const AccountParams& params = ctx.params;
  const ExchangeState& exchange = ctx.account.exchange;
  double profit = params.inverse ? exchange.coin_cash : double(exchange.cash);
  profit += double(exchange.position) * lot_worth(params, double(mid)) - exchange.funding;
  const auto fees = [&](Liquidity liquidity) {
    const double value = params.inverse ? exchange.coin_value[liquidity] : double(exchange.value[liquidity]);
    return params.fee_per_lot[liquidity] * double(exchange.lots[liquidity]) + params.fee_rate[liquidity] * value;
  };
  return profit - fees(kMakerFill) - fees(kTakerFill);  // a loop's index would force the account out of the registers
}

}  // namespace leadline::sim

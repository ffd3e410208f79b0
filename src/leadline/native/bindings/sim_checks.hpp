// What the simulator's bindings check before the rules may run.
#pragma once

#include "arrays.hpp"
#include "sim/market.hpp"

namespace leadline::sim {

template <typename Struct>
constexpr size_t kWords = sizeof(Struct) / 8;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Checks all that the rules use as an index or a divisor.
inline void check_account(const SimBatch& batch, const AccountParams& params, const Account& account,
                          const Order* orders, const ConsumedLiquidity* consumed) {
  require(params.column >= 0 && params.column < std::max<int64_t>(batch.columns, 1), "no such column of moves");
  require(params.lookback > 0 && params.sample_ns > 0 && params.decide_every > 0, "a length is not positive");
  require(account.working >= 0 && account.working <= batch.slots, "more orders than slots");
  require(account.consumed_levels >= 0 && account.consumed_levels <= kConsumedSlots, "too many consumed levels");
  require(account.next_file_order >= 0 && account.next_file_order <= batch.file_orders, "no such order");
  for (int64_t i = 0; i < account.working; ++i) require(absolute(orders[i].side) == 1, "an order has no side");
  for (int64_t i = 0; i < account.consumed_levels; ++i) require(absolute(consumed[i].side) == 1, "a level has no side");
}

}  // namespace leadline::sim

// What the simulator's bindings check before the rules may run.
#pragma once

#include "arrays.hpp"
#include "sim/tape.hpp"

namespace leadline::sim {

template <typename Struct>
constexpr size_t kWords = sizeof(Struct) / 8;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// All that the rules use as an index or a divisor.
inline void check_account(const Job& job, const Terms& terms, const Account& account, const Order* orders,
                          const Used* used) {
  require(terms.column >= 0 && terms.column < std::max<int64_t>(job.columns, 1), "no such column of moves");
  require(terms.lookback > 0 && terms.sample_ns > 0 && terms.decide_every > 0, "a length is not positive");
  require(account.working >= 0 && account.working <= job.slots, "more orders than slots");
  require(account.used_levels >= 0 && account.used_levels <= kUsedSlots, "too many used levels");
  require(account.next_file_order >= 0 && account.next_file_order <= job.file_orders, "no such order");
  for (int64_t i = 0; i < account.working; ++i) require(absolute(orders[i].side) == 1, "an order has no side");
  for (int64_t i = 0; i < account.used_levels; ++i) require(absolute(used[i].side) == 1, "a level has no side");
}

}  // namespace leadline::sim

// Filling a `SimBatch` from arrays, with the checks that keep the simulator inside them.
#pragma once

#include "arrays.hpp"
#include "sim/simulator.hpp"

namespace leadline::sim {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Returns the array's data, once it has this shape.
template <typename Array, typename... Sizes>
auto* data_of(const char* name, const Array& array, Sizes... shape) {
  require_shape(name, array, {size_t(shape)...});
  return array.data();
}

// Likewise for an array of structures, whose words are one more axis.
template <typename Struct, typename Array, typename... Sizes>
Struct* structs_of(const char* name, const Array& array, Sizes... shape) {
  return reinterpret_cast<Struct*>(data_of(name, array, shape..., sizeof(Struct) / 8));
}

// Checks all that the rules use as an index or a divisor. `index` counts an ensemble's members too.
inline void check_account(const SimBatch& batch, int64_t index) {
  const AccountParams& params = batch.params[index / (1 + batch.members)];
  const Account& account = batch.accounts[index];
  const Order* orders = batch.orders + index * (batch.slots + 2 * batch.parked_slots);
  const ConsumedLiquidity* consumed = batch.consumed + index * kConsumedSlots;
  require(params.signal_column >= 0 && params.signal_column < max<int64_t>(batch.columns, 1),
          "no such column of moves");
  require(params.lookback > 0 && params.sample_ns > 0 && params.decide_every > 0, "a length is not positive");
  require(params.strategy != kMaker ||
              (params.levels > 0 && params.levels <= kMaxLevels && maker_slots(params.levels) <= batch.slots),
          "too many levels");
  require((params.strategy == kUser) == bool(batch.layout), "a user's strategy has no function, or another has one");
  require(!batch.layout || uint64_t(batch.user_accounts[index].slots_used) <= uint64_t(batch.layout->slots),
          "no such slot");
  require(account.working >= 0 && account.working <= batch.slots, "more orders than slots");
  for (const int64_t parked : {account.parked_bids, account.parked_asks})
    require(parked >= 0 && parked <= batch.parked_slots, "more parked orders than slots");
  require(account.consumed_levels >= 0 && account.consumed_levels <= kConsumedSlots, "too many consumed levels");
  require(account.next_table_row >= 0 && account.next_table_row <= batch.table_rows, "no such order");
  for (int64_t i = 0; i < account.working; ++i) require(absolute(orders[i].side) == 1, "an order has no side");
  for (int64_t i = 0; i < account.consumed_levels; ++i) require(absolute(consumed[i].side) == 1, "a level has no side");
}

// Adds a user's strategy to the batch. `user` holds the arrays and the addresses by their names in `SimBatch`.
inline void add_user_strategy(SimBatch& batch, const nb::dict& user, int64_t values_width) {
  const auto words = [&](const char* name) { return nb::cast<In<int64_t, 1>>(user[name], /*convert=*/false); };
  const auto table = [&](const char* name) { return nb::cast<Out<int64_t, 2>>(user[name], /*convert=*/false); };
  const UserLayout& layout = *(batch.layout = structs_of<const UserLayout>("layout", words("layout")));
  require(layout.horizons >= 0 && layout.features >= 0 && !batch.members &&
              layout.inputs == 2 + 2 * layout.horizons + layout.features &&
              layout.row_width == 1 + values_width + layout.inputs,
          "the layout does not fit");
  const auto rows = nb::cast<In<double, 2>>(user["user_rows"], /*convert=*/false);
  batch.user_rows = data_of("user_rows", rows, batch.rows, layout.inputs);
  batch.user_params = data_of("user_params", table("user_params"), batch.count, layout.param_words);
  batch.user_states = data_of("user_states", table("user_states"), batch.count, layout.state_words);
  batch.user_accounts = structs_of<UserAccount>("user_accounts", table("user_accounts"), batch.count);
  const auto slots = nb::cast<Out<int64_t, 3>>(user["user_slots"], /*convert=*/false);
  batch.user_slots = structs_of<OrderSlot>("user_slots", slots, batch.count, layout.slots);
  batch.interrupted = data_of("interrupted", words("interrupted"), 1);
  batch.compiled_address = nb::cast<int64_t>(user["compiled_address"]);
  batch.python_address = nb::cast<int64_t>(user["python_address"]);
  batch.python_from = nb::cast<int64_t>(user["python_from"]);
}

// Runs one account of a batch whose values have 64 bits.
void simulate_account(const SimBatch& batch, int64_t index, bool is_bars);

}  // namespace leadline::sim

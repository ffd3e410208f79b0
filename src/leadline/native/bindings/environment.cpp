// Bindings for the agents' environment.
#include "sim_checks.hpp"
#include "sim_layout.hpp"

using namespace leadline::sim;

namespace {

template <template <typename> class View, typename Number>
__attribute__((flatten)) void step_all(const SimBatch batch, const EnvBatch envs) {
  for (int64_t i = 0; i < batch.count; ++i) step_env<View, Number>(batch, envs, i, batch.accounts[i], envs.states[i]);
}

template <typename Number>
void step_envs(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 1> trade_price_nanos, In<int64_t, 1> trade_size,
               In<int8_t, 1> trade_side, In<int64_t, 1> outage_ts, In<int64_t, 2> params, Out<int64_t, 2> accounts,
               Out<int64_t, 3> orders, Out<int64_t, 3> consumed, In<int64_t, 1> trade_start,
               In<int8_t, 1> segment_start, In<float, 2> features, In<float, 1> signs, In<float, 1> volatility,
               In<int64_t, 1> config, Out<int64_t, 2> states, In<int64_t, 2> actions, Out<float, 2> observation,
               Out<float, 2> last_observation, Out<float, 2> outcome, Out<int64_t, 1> scripted, int64_t tick_nanos) {
  const size_t rows = ts.size(), count = params.shape(0), width = signs.size();
  const bool is_bars = values.shape(1) == Bar<Number>::kWidth;
  require_shape("values", values, {rows, size_t(is_bars ? Bar<Number>::kWidth : Book<Number>::kWidth)});
  require_length(trade_size.size(), trade_price_nanos, trade_side);
  require_length(rows + 1, trade_start, segment_start);
  require_length(rows, volatility);
  require_length(kWords<EnvConfig>, config);
  require_length(count, scripted);
  if (outage_ts.size()) require_length(rows, outage_ts);
  require_shape("features", features, {rows, width});
  require_shape("params", params, {count, kWords<AccountParams>});
  require_shape("accounts", accounts, {count, kWords<Account>});
  require_shape("orders", orders, {count, kStrategySlots, kWords<Order>});
  require_shape("consumed", consumed, {count, kConsumedSlots, kWords<ConsumedLiquidity>});
  require_shape("states", states, {count, kWords<EnvState>});
  require_shape("actions", actions, {actions.size() ? count : 0, 4});
  require_shape("observation", observation, {count, width + kAccountInputs});
  require_shape("last_observation", last_observation, {count, width + kAccountInputs});
  require_shape("outcome", outcome, {count, kStepOutputs});

  SimBatch batch = {};
  batch.ts = ts.data(), batch.values = values.data(), batch.outage_ts = outage_ts.size() ? outage_ts.data() : nullptr;
  batch.trade_price_nanos = trade_price_nanos.data(), batch.trade_size = trade_size.data(),
  batch.trade_side = trade_side.data();
  batch.params = reinterpret_cast<const AccountParams*>(params.data()),
  batch.accounts = reinterpret_cast<Account*>(accounts.data());
  batch.orders = reinterpret_cast<Order*>(orders.data()),
  batch.consumed = reinterpret_cast<ConsumedLiquidity*>(consumed.data());
  batch.rows = rows, batch.count = count, batch.slots = kStrategySlots, batch.tick_nanos = tick_nanos;
  const EnvBatch envs = {trade_start.data(),
                         segment_start.data(),
                         features.data(),
                         signs.data(),
                         volatility.data(),
                         reinterpret_cast<const EnvConfig*>(config.data()),
                         reinterpret_cast<EnvState*>(states.data()),
                         actions.size() ? actions.data() : nullptr,
                         observation.data(),
                         last_observation.data(),
                         outcome.data(),
                         scripted.data()};
  require(rows > 0 && tick_nanos > 0 && envs.config->width == int64_t(width), "no events, no tick, or another width");
  require(trade_start(0) == 0 && trade_start(rows) == int64_t(trade_size.size()), "the trades' starts do not fit them");
  for (size_t i = 0; i < count; ++i) {
    const EnvState& env = envs.states[i];
    require(0 <= env.start && env.start < env.stop && 0 <= env.row && env.row < env.stop && env.stop <= batch.rows,
            "an env is outside the market");
    check_account(batch, batch.params[i], batch.accounts[i], batch.orders + i * kStrategySlots,
                  batch.consumed + i * kConsumedSlots);
  }
  for (size_t i = 0; i < actions.size(); ++i) {
    require(0 <= actions.data()[i] && actions.data()[i] < (i % 4 ? 3 : 4), "no such action");
  }
  nb::gil_scoped_release release;
  (is_bars ? step_all<Bar, Number> : step_all<Book, Number>)(batch, envs);
}

template <typename Number>
void bind_step_envs(nb::module_& module) {
  module.def("step_envs", &step_envs<Number>, "ts"_a, "values"_a.noconvert(), "trade_price_nanos"_a, "trade_size"_a,
             "trade_side"_a, "outage_ts"_a, "params"_a, "accounts"_a.noconvert(), "orders"_a.noconvert(),
             "consumed"_a.noconvert(), "trade_start"_a, "segment_start"_a, "features"_a, "signs"_a, "volatility"_a,
             "config"_a, "states"_a.noconvert(), "actions"_a, "observation"_a.noconvert(),
             "last_observation"_a.noconvert(), "outcome"_a.noconvert(), "scripted"_a.noconvert(), "tick_nanos"_a);
}

}  // namespace

void bind_environment(nb::module_& module) {
  bind_step_envs<int32_t>(module);
  bind_step_envs<int64_t>(module);
  module.def("environment_types",
             [] { return nb::make_tuple(fields_of<EnvState>(), fields_of<EnvConfig>(), fields_of<EnvBatch>()); });
}

// Bindings for the agents' environment.
#include "boundary.hpp"
#include "layout.hpp"

using namespace leadline::sim;

namespace {

template <template <typename> class View, typename Number>
__attribute__((flatten)) void step_all(const Job job, const Arena arena) {
  for (int64_t i = 0; i < job.count; ++i) step_lane<View, Number>(job, arena, i, job.accounts[i], arena.lanes[i]);
}

template <typename Number>
void step_lanes(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 1> trade_price_nanos, In<int64_t, 1> trade_size,
                In<int8_t, 1> trade_side, In<int64_t, 1> outage_ts, In<int64_t, 2> terms, Out<int64_t, 2> accounts,
                Out<int64_t, 3> orders, Out<int64_t, 3> used, In<int64_t, 1> trade_start, In<int8_t, 1> opens,
                In<float, 2> features, In<float, 1> signs, In<float, 1> volatility, In<int64_t, 1> rules,
                Out<int64_t, 2> lanes, In<int64_t, 2> actions, Out<float, 2> observation,
                Out<float, 2> last_observation, Out<float, 2> outcome, Out<int64_t, 1> scripted, int64_t tick_nanos) {
  const size_t rows = ts.size(), count = terms.shape(0), width = signs.size();
  const bool is_bars = values.shape(1) == Bar<Number>::kWidth;
  require_shape("values", values, {rows, size_t(is_bars ? Bar<Number>::kWidth : Book<Number>::kWidth)});
  require_length(trade_size.size(), trade_price_nanos, trade_side);
  require_length(rows + 1, trade_start, opens);
  require_length(rows, volatility);
  require_length(kWords<Rules>, rules);
  require_length(count, scripted);
  if (outage_ts.size()) require_length(rows, outage_ts);
  require_shape("features", features, {rows, width});
  require_shape("terms", terms, {count, kWords<Terms>});
  require_shape("accounts", accounts, {count, kWords<Account>});
  require_shape("orders", orders, {count, kStrategySlots, kWords<Order>});
  require_shape("used", used, {count, kUsedSlots, kWords<Used>});
  require_shape("lanes", lanes, {count, kWords<Lane>});
  require_shape("actions", actions, {actions.size() ? count : 0, 4});
  require_shape("observation", observation, {count, width + kAccountInputs});
  require_shape("last_observation", last_observation, {count, width + kAccountInputs});
  require_shape("outcome", outcome, {count, kOutcomes});

  Job job = {};
  job.ts = ts.data(), job.values = values.data(), job.outage_ts = outage_ts.size() ? outage_ts.data() : nullptr;
  job.trade_price_nanos = trade_price_nanos.data(), job.trade_size = trade_size.data(),
  job.trade_side = trade_side.data();
  job.terms = reinterpret_cast<const Terms*>(terms.data()), job.accounts = reinterpret_cast<Account*>(accounts.data());
  job.orders = reinterpret_cast<Order*>(orders.data()), job.used = reinterpret_cast<Used*>(used.data());
  job.rows = rows, job.count = count, job.slots = kStrategySlots, job.tick_nanos = tick_nanos;
  const Arena arena = {trade_start.data(),
                       opens.data(),
                       features.data(),
                       signs.data(),
                       volatility.data(),
                       reinterpret_cast<const Rules*>(rules.data()),
                       reinterpret_cast<Lane*>(lanes.data()),
                       actions.size() ? actions.data() : nullptr,
                       observation.data(),
                       last_observation.data(),
                       outcome.data(),
                       scripted.data()};
  require(rows > 0 && tick_nanos > 0 && arena.rules->width == int64_t(width), "no events, no tick, or another width");
  require(trade_start(0) == 0 && trade_start(rows) == int64_t(trade_size.size()), "the trades' starts do not fit them");
  for (size_t i = 0; i < count; ++i) {
    const Lane& lane = arena.lanes[i];
    require(0 <= lane.start && lane.start < lane.stop && 0 <= lane.row && lane.row < lane.stop && lane.stop <= job.rows,
            "a lane is outside the market");
    check_account(job, job.terms[i], job.accounts[i], job.orders + i * kStrategySlots, job.used + i * kUsedSlots);
  }
  for (size_t i = 0; i < actions.size(); ++i) {
    require(0 <= actions.data()[i] && actions.data()[i] < (i % 4 ? 3 : 4), "no such action");
  }
  nb::gil_scoped_release release;
  (is_bars ? step_all<Bar, Number> : step_all<Book, Number>)(job, arena);
}

template <typename Number>
void bind_step_lanes(nb::module_& module) {
  module.def("step_lanes", &step_lanes<Number>, "ts"_a, "values"_a.noconvert(), "trade_price_nanos"_a, "trade_size"_a,
             "trade_side"_a, "outage_ts"_a, "terms"_a, "accounts"_a.noconvert(), "orders"_a.noconvert(),
             "used"_a.noconvert(), "trade_start"_a, "opens"_a, "features"_a, "signs"_a, "volatility"_a, "rules"_a,
             "lanes"_a.noconvert(), "actions"_a, "observation"_a.noconvert(), "last_observation"_a.noconvert(),
             "outcome"_a.noconvert(), "scripted"_a.noconvert(), "tick_nanos"_a);
}

}  // namespace

void bind_environment(nb::module_& module) {
  bind_step_lanes<int32_t>(module);
  bind_step_lanes<int64_t>(module);
  module.def("environment_types",
             [] { return nb::make_tuple(fields_of<Lane>(), fields_of<Rules>(), fields_of<Arena>()); });
}

// The agents' environment: each env is an account at its own position in the market, under the simulator's rules.
//
// A step takes an action at the env's event, and runs on to the next decision.
#pragma once

#include "simulator.hpp"

namespace leadline::sim {

constexpr int64_t kAccountInputs = 9;  // agents/env/actions.py names them
enum StepOutput : int64_t {
  kProfitPart,
  kDrawdownPart,
  kInventoryPart,
  kTailPart,
  kTerminal,
  kTruncated,
  kExposure,
  kMove,
  kStepOutputs
};

enum SegmentStart : int8_t { kNoStart, kAfterForeseenEnd, kAfterHalt };

struct EnvState {
  int64_t row, start, stop;
  int64_t script;  // a scripted Strategy whose action is wanted too, or 0
  // `held` counts the decisions that the position has kept its side; `cap` is what `apply_risk_rules` last returned.
  int64_t mirrored, episodes, decisions, held, cap, finished;
  double profit, peak, value_at_risk;
  double unit;  // the lots that rewards and positions are scaled by
};

struct EnvConfig {
  int64_t width;    // of the market's features
  int64_t episode;  // in decisions. With 0, each env runs once, from its start to its stop.
  int64_t restarts, seed, mirrors, quotes;
  double drawdown, inventory, tail;
};

// The envs' arrays. A SimBatch beside it holds the market and the accounts.
struct EnvBatch {
  const int64_t* print_start;   // [rows + 1]
  const int8_t* segment_start;  // [rows + 1]: a SegmentStart
  const float *features, *signs, *volatility;
  const EnvConfig* config;
  EnvState* states;
  const int64_t* actions;  // [envs, 4], or null to reset the envs
  float *observation, *last_observation, *outcome;
  int64_t* scripted;
};

// Writes what an agent sees of its account, which is only what its strategy knows. A mirrored env sees bids as asks,
// and longs as shorts. `volatility` is the mid's over one decision, in half ticks.
template <typename View>
inline void write_account_inputs(const StrategyContext& ctx, const EnvState& env, int64_t now, const View& view,
                                 double volatility, bool quotes, float* out) {
  const LocalState& local = ctx.account.local;
  const double side = env.mirrored ? -1 : 1, profit = known_profit(ctx, view.mid());
  const double money_scale = env.unit * volatility * half_tick_worth(ctx.params, view.mid());
  const auto softsign = [](double value, double scale) { return value / (absolute(value) + scale); };
  out[0] = float(2 * softsign(side * double(local.position), env.unit));
  out[1] = quotes ? 0 : float(2 * softsign(side * double(open_lots(ctx, +1) - open_lots(ctx, -1)), env.unit));
  out[2] = float(local.position ? softsign(profit - local.profit_at_entry, 2 * money_scale) : 0);
  out[3] = float(softsign(double(env.held), 8));
  out[4] = float(softsign(ctx.account.risk.peak_profit - profit, 4 * money_scale));
  out[5] = out[6] = 0;
  out[7] = float(softsign(double(max<int64_t>(env.cap, 0)), env.unit));
  out[8] = quotes ? 0 : float(side * double(ctx.account.risk.blocked_side));
  for (int64_t i = 0; i < ctx.account.working; ++i) {
    const Order& order = ctx.orders[i];
    if (order.type != kPostOnly || order.cancel_ts != kNever) continue;
    const bool in_flight = order.arrival_ts >= now, is_bid = (order.side > 0) != bool(env.mirrored);
    const double ahead = in_flight ? 1 : min(order.queue_ahead / double(max<int64_t>(order.displayed, 1)), 1.0);
    if (quotes) {
      const int64_t behind = order.side * (view.touch(order.side, ctx.params) - order.price);
      out[is_bid ? 1 : 8] = float(2 * softsign(double(behind), 2)), out[is_bid ? 5 : 6] = float(2 - ahead);
    } else {
      out[5] = 1, out[6] = float(ahead);
    }
  }
}

template <typename View, typename Number>
struct EnvStepper {
  const SimBatch& batch;
  const EnvBatch& envs;
  const EnvConfig& config;
  StrategyContext& ctx;
  EnvState& env;

  View view() const { return {static_cast<const Number*>(batch.values) + env.row * View::kWidth}; }
  double scale() const { return env.unit * double(envs.volatility[env.row]); }
  double money_scale() const { return scale() * half_tick_worth(ctx.params, view().mid()); }
  Prints prints() const {
    const int64_t* start = envs.print_start + env.row;
    return {batch.prints + start[0], batch.prints + start[1], batch.matched, batch.tick_nanos};
  }

  void enter_event() {
    const int64_t now = batch.ts[env.row], outage_ts = batch.outage_ts ? batch.outage_ts[env.row] : kNever;
    env.cap = process_event(ctx, batch, now, view(), prints(), {kAgent, 0, kNoAction, outage_ts});
    if (env.script) {
      ctx.account.strategy_state.target =
          choose_target(ctx, now, view(), prints(), {Strategy(env.script), 0, 0, kNever});
    }
  }

  // Acts at the env's event, and moves to the next. Returns false at the env's stop.
  bool act_and_advance(int64_t action) {
    decide(ctx, batch.ts[env.row], view(), prints(), {kAgent, 0, action, kNever}, env.cap);
    const bool stops = env.row + 1 >= env.stop;
    const int8_t ahead = envs.segment_start[env.row + 1];
    if (stops || ahead) close_segment(ctx, batch, view(), stops || ahead == kAfterForeseenEnd);
    if (stops) return false;
    if (ctx.performance && !ahead) mark_to_market(ctx, batch.ts[env.row + 1]);
    return ++env.row, true;
  }

  void restart(int64_t index) {
    ctx.account = {};
    if (ctx.performance) *ctx.performance = {};
    env.decisions = env.held = env.finished = 0, env.profit = env.peak = 0;
    env.row = env.start, env.value_at_risk *= config.restarts;
    if (!config.episode) return;
    const uint64_t draw = splitmix64(splitmix64(splitmix64(config.seed + 1) + index) + ++env.episodes);
    env.row = int64_t((draw >> 1) % uint64_t(max<int64_t>(batch.rows - 1, 1))), env.stop = batch.rows;
    env.mirrored = config.mirrors && (draw & 1);
  }

  void write_observation(float* out) const {
    const float* features = envs.features + env.row * config.width;
    for (int64_t i = 0; i < config.width; ++i) out[i] = env.mirrored ? features[i] * envs.signs[i] : features[i];
    write_account_inputs(ctx, env, batch.ts[env.row], view(), envs.volatility[env.row], config.quotes,
                         out + config.width);
  }

  // The change in true equity, in units of the volatility that was known at the decision.
  void write_reward(float* out, double scale) {
    const ExchangeState& exchange = ctx.account.exchange;
    const double profit = true_profit(ctx, view().mid());
    const double gain = (profit - env.profit) / scale, held = double(exchange.position) / env.unit;
    const double deeper = max(env.peak - profit, 0.0) - (env.peak - env.profit);
    env.profit = profit, env.peak = max(env.peak, profit);
    // The loss beyond the env's running 95% quantile, over 5%, is what a step adds to the CVaR.
    const double beyond = max(-gain - env.value_at_risk, 0.0);
    env.value_at_risk = max(env.value_at_risk + 0.1 * ((beyond > 0) - 0.05), 0.0);
    out[kProfitPart] = float(gain);
    out[kDrawdownPart] = float(-config.drawdown * max(deeper, 0.0) / scale);
    out[kInventoryPart] = float(-config.inventory * held * held);
    out[kTailPart] = float(-config.tail * min(beyond / 0.05, 3.0));
    out[kExposure] = float(absolute(held));
  }
};

inline int64_t mirrored_direction(int64_t direction, bool mirrored) {
  return mirrored && direction % 2 == 0 ? kLong - direction : direction;
}

template <template <typename> class ViewOf, typename Number>
void step_env(const SimBatch& batch, const EnvBatch& envs, int64_t index, Account& account, EnvState& env) {
  Journal no_journal = {};
  const EnvConfig config = *envs.config;
  StrategyContext ctx = {batch.params[index],
                         account,
                         batch.orders + index * kStrategySlots,
                         kStrategySlots,
                         batch.consumed + index * kConsumedSlots,
                         no_journal,
                         0};
  if (batch.performance) ctx.performance = batch.performance + index;
  EnvStepper<ViewOf<Number>, Number> stepper = {batch, envs, config, ctx, env};
  const int64_t width = config.width + kAccountInputs;
  float* outcome = envs.outcome + index * kStepOutputs;
  for (int64_t i = 0; i < kStepOutputs; ++i) outcome[i] = 0;

  bool begins = !envs.actions;
  if (!begins && !env.finished) {
    const int64_t* chosen = envs.actions + 4 * index;
    const int64_t bid = env.mirrored, ask = 1 - bid;
    int64_t action = config.quotes
                         ? quote_code(chosen[bid], chosen[ask], chosen[2 + bid], chosen[2 + ask])
                         : action_code(mirrored_direction(chosen[0], env.mirrored), chosen[1], chosen[2], chosen[3]);
    const int64_t side = sign(account.local.position);
    const double scale = stepper.scale(), money_scale = stepper.money_scale();
    const int64_t mid = stepper.view().mid();
    bool running;
    while ((running = stepper.act_and_advance(action))) {
      stepper.enter_event();
      if (account.strategy_state.events % ctx.params.decide_every == 0) break;
      action = kNoAction;
    }
    env.held = side && side == sign(account.local.position) ? env.held + 1 : 0;
    stepper.write_reward(outcome, money_scale);
    outcome[kMove] = float(double((stepper.view().mid() - mid) * (env.mirrored ? -1 : 1)) * env.unit / scale);
    stepper.write_observation(envs.last_observation + index * width);
    const bool stopped = account.risk.exiting == kBreaker && !account.local.position && !account.working;
    outcome[kTerminal] = stopped;
    outcome[kTruncated] = !stopped && (!running || ++env.decisions == config.episode);
    env.finished = outcome[kTerminal] + outcome[kTruncated] > 0;
    begins = env.finished && config.restarts;
  }
  if (begins) stepper.restart(index), stepper.enter_event();
  stepper.write_observation(envs.observation + index * width);
  const int64_t scripted_side = sign(account.strategy_state.target);
  envs.scripted[index] =
      config.quotes ? -1 : mirrored_direction(scripted_side ? kKeep + scripted_side : kFlat, env.mirrored);
}

}  // namespace leadline::sim

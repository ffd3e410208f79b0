// The agents' environment: each lane is an account at its own place in the market, under the simulator's rules.
//
// A step takes an action at the lane's event, and runs on to the next decision.
#pragma once

#include "simulator.hpp"

namespace leadline::sim {

constexpr int64_t kAccountInputs = 9;  // agents/observations.py names them
enum Outcome : int64_t {
  kProfitPart,
  kDrawdownPart,
  kInventoryPart,
  kTailPart,
  kTerminal,
  kTruncated,
  kHeld,
  kMove,
  kOutcomes
};

struct Lane {
  int64_t row, start, stop;
  int64_t script;  // a scripted Strategy whose advice is wanted, or 0
  int64_t mirrored, episodes, decisions, held, cap, finished;
  double profit, peak, value_at_risk;
  double unit;  // the lots that rewards and positions are scaled by
};

struct Rules {
  int64_t width;    // of the market's features
  int64_t episode;  // in decisions. With 0, each lane runs once, from its start to its stop.
  int64_t restarts, seed, mirrors;
  double drawdown, inventory, tail;
};

// Beside a Job, which holds the market and the accounts.
struct Arena {
  const int64_t* trade_start;  // [rows + 1]
  const int8_t* opens;         // [rows + 1]: a segment starts here, or the data ends
  const float *features, *signs, *volatility;
  const Rules* rules;
  Lane* lanes;
  const int64_t* actions;  // [lanes, 4], or null to begin
  float *observation, *last_observation, *outcome;
  int64_t* scripted;
};

template <typename View, typename Number>
struct Walker {
  const Job& job;
  const Arena& arena;
  const Rules& rules;
  Desk& desk;
  Lane& lane;

  View view() const { return {static_cast<const Number*>(job.values) + lane.row * View::kWidth}; }
  double scale() const { return lane.unit * double(arena.volatility[lane.row]); }
  Trades trades() const {
    const int64_t* start = arena.trade_start + lane.row;
    return {job.trade_price_nanos, job.trade_size, job.trade_side, start[0], start[1], job.tick_nanos};
  }

  void arrive() {
    const int64_t now = job.ts[lane.row], outage_ts = job.outage_ts ? job.outage_ts[lane.row] : kNever;
    lane.cap = observe(desk, job, now, view(), trades(), {kAgent, 0, kNoAction, outage_ts});
    if (lane.script) {
      desk.account.memory.target = choose_target(desk, now, view(), trades(), {Strategy(lane.script), 0, 0, kNever});
    }
  }

  // Acts at the lane's event, and moves to the next. Returns false at the lane's stop.
  bool leave(int64_t action) {
    decide(desk, job.ts[lane.row], view(), trades(), {kAgent, 0, action, kNever}, lane.cap);
    const bool stops = lane.row + 1 >= lane.stop;
    if (stops || arena.opens[lane.row + 1]) close_segment(desk, job, view());
    if (stops) return false;
    return ++lane.row, true;
  }

  void restart(int64_t index) {
    desk.account = {};
    lane.decisions = lane.held = lane.finished = 0, lane.profit = lane.peak = 0;
    lane.row = lane.start, lane.value_at_risk *= rules.restarts;
    if (!rules.episode) return;
    const uint64_t draw = scrambled(scrambled(scrambled(rules.seed + 1) + index) + ++lane.episodes);
    lane.row = int64_t((draw >> 1) % uint64_t(most<int64_t>(job.rows - 1, 1))), lane.stop = job.rows;
    lane.mirrored = rules.mirrors && (draw & 1);
  }

  // Only what the strategy has heard of. A mirrored lane sees bids as asks, and longs as shorts.
  void show(float* out) const {
    const float* features = arena.features + lane.row * rules.width;
    for (int64_t i = 0; i < rules.width; ++i) out[i] = lane.mirrored ? features[i] * arena.signs[i] : features[i];
    const Belief& belief = desk.account.belief;
    const double side = lane.mirrored ? -1 : 1, profit = profit_at(belief, view().mid());
    const auto squashed = [](double value, double usual) { return value / (absolute(value) + usual); };
    double resting = 0, ahead = 0;
    for (int64_t i = 0; i < desk.account.working; ++i) {
      const Order& order = desk.orders[i];
      if (order.type != kPostOnly || order.cancel_ts != kNever) continue;
      resting = 1;
      ahead =
          order.arrival_ts >= job.ts[lane.row] ? 1 : least(order.ahead / double(most<int64_t>(order.shown, 1)), 1.0);
    }
    const double own[kAccountInputs] = {
        2 * squashed(side * double(belief.position), lane.unit),
        2 * squashed(side * double(open_lots(desk, +1) - open_lots(desk, -1)), lane.unit),
        belief.position ? squashed(profit - belief.profit_at_entry, 2 * scale()) : 0,
        squashed(double(lane.held), 8),
        squashed(desk.account.guard.peak_profit - profit, 4 * scale()),
        resting,
        ahead,
        squashed(double(most<int64_t>(lane.cap, 0)), lane.unit),
        side * double(desk.account.guard.barred_side)};
    for (int64_t i = 0; i < kAccountInputs; ++i) out[rules.width + i] = float(own[i]);
  }

  // The change in true equity, in units of the volatility that was known at the decision.
  void reward(float* out, double scale) {
    const Ledger& ledger = desk.account.ledger;
    double profit = double(ledger.cash) + double(ledger.position) * double(view().mid());
    for (int how = 0; how < 2; ++how) {
      profit -=
          desk.terms.fee_per_lot[how] * double(ledger.lots[how]) + desk.terms.fee_rate[how] * double(ledger.value[how]);
    }
    const double gain = (profit - lane.profit) / scale, held = double(ledger.position) / lane.unit;
    const double deeper = most(lane.peak - profit, 0.0) - (lane.peak - lane.profit);
    lane.profit = profit, lane.peak = most(lane.peak, profit);
    // The loss beyond the lane's running 95% quantile, over 5%, is what a step adds to the CVaR.
    const double beyond = most(-gain - lane.value_at_risk, 0.0);
    lane.value_at_risk = most(lane.value_at_risk + 0.1 * ((beyond > 0) - 0.05), 0.0);
    out[kProfitPart] = float(gain);
    out[kDrawdownPart] = float(-rules.drawdown * most(deeper, 0.0) / scale);
    out[kInventoryPart] = float(-rules.inventory * held * held);
    out[kTailPart] = float(-rules.tail * least(beyond / 0.05, 3.0));
    out[kHeld] = float(absolute(held));
  }
};

inline int64_t mirrored_direction(int64_t direction, bool mirrored) {
  return mirrored && direction % 2 == 0 ? kLong - direction : direction;
}

template <template <typename> class ViewOf, typename Number>
void step_lane(const Job& job, const Arena& arena, int64_t index, Account& account, Lane& lane) {
  Journal unkept = {};
  const Rules rules = *arena.rules;
  Desk desk = {
      job.terms[index], account, job.orders + index * kStrategySlots, kStrategySlots, job.used + index * kUsedSlots,
      unkept,           0};
  Walker<ViewOf<Number>, Number> walker = {job, arena, rules, desk, lane};
  const int64_t width = rules.width + kAccountInputs;
  float* outcome = arena.outcome + index * kOutcomes;
  for (int64_t i = 0; i < kOutcomes; ++i) outcome[i] = 0;

  bool begins = !arena.actions;
  if (!begins && !lane.finished) {
    const int64_t* chosen = arena.actions + 4 * index;
    int64_t action = action_code(mirrored_direction(chosen[0], lane.mirrored), chosen[1], chosen[2], chosen[3]);
    const int64_t side = sign(account.belief.position);
    const double scale = walker.scale();
    const int64_t mid = walker.view().mid();
    bool goes_on;
    while ((goes_on = walker.leave(action))) {
      walker.arrive();
      if (account.memory.events % desk.terms.decide_every == 0) break;
      action = kNoAction;
    }
    lane.held = side && side == sign(account.belief.position) ? lane.held + 1 : 0;
    walker.reward(outcome, scale);
    outcome[kMove] = float(double((walker.view().mid() - mid) * (lane.mirrored ? -1 : 1)) * lane.unit / scale);
    walker.show(arena.last_observation + index * width);
    const bool stopped = account.guard.exiting == kBreaker && !account.belief.position && !account.working;
    outcome[kTerminal] = stopped;
    outcome[kTruncated] = !stopped && (!goes_on || ++lane.decisions == rules.episode);
    lane.finished = outcome[kTerminal] + outcome[kTruncated] > 0;
    begins = lane.finished && rules.restarts;
  }
  if (begins) walker.restart(index), walker.arrive();
  walker.show(arena.observation + index * width);
  const int64_t advised = sign(account.memory.target);
  arena.scripted[index] = mirrored_direction(advised ? kKeep + advised : kFlat, lane.mirrored);
}

}  // namespace leadline::sim

// How an agent's actions become orders. docs/agents.md describes the four branches.
#pragma once

#include "market.hpp"
#include "risk.hpp"

namespace leadline::sim {

enum Direction : int64_t { kShort, kKeep, kLong, kFlat };
enum OrderStyle : int64_t { kAtMarket, kAtTouch, kPassive };

constexpr int64_t kNoAction = -1;

inline int64_t action_code(int64_t direction, int64_t size, int64_t style, int64_t urgency) {
  return ((direction * 3 + size) * 3 + style) * 3 + urgency;
}

// Repeating the action behind a resting order keeps its place in the queue, and its deadline.
inline void accept_action(StrategyContext& ctx, int64_t action) {
  const int64_t urgency = action % 3, style = action / 3 % 3, size = action / 9 % 3, direction = action / 27;
  if (action == kNoAction || direction == kKeep) return;
  const int64_t side = (direction == kLong) - (direction == kShort);
  const int64_t target = side * max<int64_t>(ctx.params.position_limit >> (2 - size), 1);
  if (side != ctx.account.risk.blocked_side) ctx.account.risk.blocked_side = 0;
  ActionState& intent = ctx.account.intent;
  if (intent.live && intent.target == target && intent.style == style) return;
  intent = {true, target, style, urgency, ctx.account.strategy_state.events + (4 >> urgency) * ctx.params.decide_every};
}

// A market order or an IOC gets one try. A passive order joins the touch, and crosses when its time is up.
template <typename View>
inline void execute_action(StrategyContext& ctx, int64_t now, const View& view, int64_t action, int64_t cap) {
  Account& account = ctx.account;
  ActionState& intent = account.intent;
  accept_action(ctx, action);
  if (cap == kRiskOverride || account.risk.blocked_side) intent.live = false;
  if (!intent.live) return;
  const bool crosses = intent.style == kPassive && account.strategy_state.events >= intent.cross_at_event;
  const bool rests = intent.style == kPassive && !crosses;

  if (absolute(intent.target) > cap) count_cut(ctx, cap);
  const int64_t need = sign(intent.target) * min(absolute(intent.target), cap) - account.local.position;
  const int64_t side = sign(need), lots = absolute(need);
  bool busy = false;
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = ctx.orders[i];
    if (!rests || order.side != side || order.local_leaves_qty > lots) cancel_order(ctx, order, now);
    busy |= !View::kIsBar || order.cancel_ts == kNever;  // on bars a cancel is sure to come first
  }
  if (busy) return;
  if (rests) {
    send_order(ctx, now, side, lots, kPostOnly, view.touch(side ? side : 1, ctx.params));
  } else if (intent.style == kAtTouch) {
    send_order(ctx, now, side, lots, kIoc, view.touch(side ? -side : 1, ctx.params));
  } else {
    send_order(ctx, now, side, lots, kMarket, crosses || intent.urgency == 2 ? 0 : 1 + 2 * intent.urgency);
  }
  intent.live = lots && rests;
}

}  // namespace leadline::sim

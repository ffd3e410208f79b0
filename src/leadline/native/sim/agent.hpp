// How an agent's actions become orders. docs/agents.md describes the four branches.
#pragma once

#include "risk.hpp"
#include "tape.hpp"

namespace leadline::sim {

enum Direction : int64_t { kShort, kKeep, kLong, kFlat };
enum Style : int64_t { kAtMarket, kAtTouch, kPassive };

constexpr int64_t kNoAction = -1;

inline int64_t action_code(int64_t direction, int64_t size, int64_t style, int64_t urgency) {
  return ((direction * 3 + size) * 3 + style) * 3 + urgency;
}

// Asking again for what a resting order is already after keeps its place in the queue, and its deadline.
inline void adopt(Desk& desk, int64_t action) {
  const int64_t urgency = action % 3, style = action / 3 % 3, size = action / 9 % 3, direction = action / 27;
  if (action == kNoAction || direction == kKeep) return;
  const int64_t side = (direction == kLong) - (direction == kShort);
  const int64_t target = side * most<int64_t>(desk.terms.position_limit >> (2 - size), 1);
  if (side != desk.account.guard.barred_side) desk.account.guard.barred_side = 0;
  Plan& plan = desk.account.plan;
  if (plan.live && plan.target == target && plan.style == style) return;
  plan = {true, target, style, urgency, desk.account.memory.events + (4 >> urgency) * desk.terms.decide_every};
}

// A market order or an IOC gets one try. A passive order joins the touch, and crosses when its time is up.
template <typename View>
void follow_plan(Desk& desk, int64_t now, const View& view, int64_t action, int64_t cap) {
  Account& account = desk.account;
  Plan& plan = account.plan;
  adopt(desk, action);
  if (cap == kOverruled || account.guard.barred_side) plan.live = false;
  if (!plan.live) return;
  const bool crosses = plan.style == kPassive && account.memory.events >= plan.cross_at_event;
  const bool rests = plan.style == kPassive && !crosses;

  const int64_t need = sign(plan.target) * least(absolute(plan.target), cap) - account.belief.position;
  const int64_t side = sign(need), lots = absolute(need);
  bool busy = false;
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = desk.orders[i];
    if (!rests || order.side != side || order.believed_left > lots) cancel(desk, order, now);
    busy |= !View::kIsBar || order.cancel_ts == kNever;  // on bars a cancel is sure to come first
  }
  if (busy) return;
  if (rests) {
    send(desk, now, side, lots, kPostOnly, view.touch(side ? side : 1, desk.terms));
  } else if (plan.style == kAtTouch) {
    send(desk, now, side, lots, kIoc, view.touch(side ? -side : 1, desk.terms));
  } else {
    send(desk, now, side, lots, kMarket, crosses || plan.urgency == 2 ? 0 : 1 + 2 * plan.urgency);
  }
  plan.live = lots && rests;
}

}  // namespace leadline::sim

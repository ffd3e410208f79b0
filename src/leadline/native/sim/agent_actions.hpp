// How an agent's actions become orders. docs/agents.md describes the branches of both kinds.
#pragma once

#include "maker.hpp"

namespace leadline::sim {

enum Direction : int64_t { kShort, kKeep, kLong, kFlat };
enum OrderStyle : int64_t { kAtMarket, kAtTouch, kPassive, kQuoting };
enum QuoteChoice : int64_t { kQuoteOff, kInsideTouch, kJoinTouch, kQuoteChoices = 6 };  // then 1, 2 and 4 ticks behind

constexpr int64_t kNoAction = -1;
constexpr int64_t kReportCap = -2;  // only leaves the cap in `intent.target`, for a caller that then undoes the event
constexpr int64_t kFirstQuoteCode = 4 * 3 * 3 * 3;

inline int64_t action_code(int64_t direction, int64_t size, int64_t style, int64_t urgency) {
  return ((direction * 3 + size) * 3 + style) * 3 + urgency;
}

inline int64_t quote_code(int64_t bid, int64_t ask, int64_t bid_size, int64_t ask_size) {
  return kFirstQuoteCode + ((bid * kQuoteChoices + ask) * 3 + bid_size) * 3 + ask_size;
}

inline int64_t lots_of_size(const AccountParams& params, int64_t size) {
  return max<int64_t>(params.position_limit >> (2 - size), 1);
}

// Returns whether the agent quotes. Its last such action holds until the next.
inline bool accept_quotes(ActionState& intent, int64_t action) {
  if (action >= kFirstQuoteCode) intent.target = action - kFirstQuoteCode, intent.style = kQuoting;
  return intent.style == kQuoting && action != kReportCap;
}

// The quotes follow the touch. One that is to improve on it joins it where the spread has no room.
template <typename View>
inline Quotes agent_quotes(const StrategyContext& ctx, const View& view) {
  const int code = int(ctx.account.intent.target), bid = code / (9 * kQuoteChoices), ask = code / 9 % kQuoteChoices;
  const int64_t best_bid = view.touch(+1, ctx.params), best_ask = view.touch(-1, ctx.params);
  const bool has_room = best_ask - best_bid > (bid == kInsideTouch) + (ask == kInsideTouch);
  const auto behind = [&](int choice) { return choice == kInsideTouch ? -int(has_room) : 1 << choice >> 3; };
  return {bid == kQuoteOff ? kNoQuote : best_bid - behind(bid), ask == kQuoteOff ? kNoQuote : best_ask + behind(ask),
          lots_of_size(ctx.params, code / 3 % 3), lots_of_size(ctx.params, code % 3)};
}

// Repeating the action behind a resting order keeps its place in the queue, and its deadline.
inline void accept_action(StrategyContext& ctx, int64_t action) {
  const int64_t urgency = action % 3, style = action / 3 % 3, size = action / 9 % 3, direction = action / 27;
  if (action == kNoAction || direction == kKeep) return;
  const int64_t side = (direction == kLong) - (direction == kShort);
  const int64_t target = side * lots_of_size(ctx.params, size);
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
  if (action == kReportCap) {
    intent.target = cap;
    return;
  }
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

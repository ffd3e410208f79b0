// The built-in market maker: a ladder of post-only quotes on each side.
#pragma once

#include "market.hpp"
#include "risk.hpp"

namespace leadline::sim {

constexpr int64_t kNoQuote = kNever;
constexpr int64_t kMaxLevels = 10;

// Each level has a quote and one that is being cancelled, on each side. The last is for an exit.
constexpr int64_t maker_slots(int64_t levels) { return 4 * levels + 1; }

// Each side's best price, or kNoQuote, and the lots of each of its levels.
struct Quotes {
  int64_t bid, ask, bid_lots, ask_lots;
};

// Cancels the quotes that are off the ladder from `best`, and sends those that it lacks. The others keep their places.
inline void update_ladder(StrategyContext& ctx, int64_t now, int64_t side, int64_t best, int64_t size, int64_t cap) {
  const int levels = best == kNoQuote ? 0 : int(ctx.params.levels);
  const int64_t step = side * ctx.params.level_spacing;
  int64_t room = cap - side * ctx.account.local.position;
  int orders = 0, quoted = 0;  // a bit for each level
  for (int i = 0; i < int(ctx.account.working); ++i) {
    Order& order = ctx.orders[i];
    if (int(order.side) != int(side)) continue;
    int level = 0;
    while (level < levels && order.price != best - level * step) ++level;
    if (level == levels) cancel_order(ctx, order, now);
    if (order.cancel_ts == kNever) quoted |= level < levels ? 1 << level : -1;  // nothing is sent beside an exit
    room -= order.local_leaves_qty, ++orders;
  }
  for (int level = 0; level < levels && orders < 2 * levels; ++level) {
    if (quoted >> level & 1) continue;
    const int64_t lots = min(size, room);
    send_order(ctx, now, side, lots, kPostOnly, best - level * step, kByStrategy, 2 * level + (side < 0));
    room -= lots, ++orders;
  }
}

// Returns the last best quote in place of the wanted one, if it still works and is within the requote threshold.
inline int64_t kept_or_moved(const StrategyContext& ctx, int64_t side, int64_t last, int64_t wanted) {
  if (last == wanted || last == kNoQuote || wanted == kNoQuote || absolute(wanted - last) > ctx.params.requote) {
    return wanted;
  }
  for (int i = 0; i < int(ctx.account.working); ++i) {
    const Order& order = ctx.orders[i];
    if (order.side == side && order.price == last && order.cancel_ts == kNever) return last;
  }
  return wanted;
}

// At the touch, skew only backs off the adverse side. With a half-spread it moves both, short of crossing.
// A forecast over `pull` cancels the side that it goes against.
template <typename View>
inline Quotes maker_quotes(StrategyContext& ctx, const View& view, double move, int64_t cap) {
  constexpr double kFarthestTicks = 1000;
  const AccountParams& params = ctx.params;
  const double skew =
      params.skew * move - params.inventory_skew * (double(ctx.account.local.position) * params.inverse_size);
  const double shift = min(max(skew, -kFarthestTicks), kFarthestTicks);
  int64_t bid = view.touch(+1, params), ask = view.touch(-1, params);
  if (params.quote_half_spread < 0) {
    const int64_t ticks_back = floor_count(absolute(shift) + 0.5);
    bid -= shift < 0 ? ticks_back : 0, ask += shift > 0 ? ticks_back : 0;
  } else {
    const int64_t best_bid = bid;
    const double fair = double(view.mid() - 2 * best_bid) / 2 + shift;  // in ticks over the best bid
    bid = min(best_bid + int64_t(floor(fair - params.quote_half_spread)), ask - 1);
    ask = max(best_bid + int64_t(ceil(fair + params.quote_half_spread)), max(best_bid, bid) + 1);
  }
  if (absolute(move) > params.pull) bid = move < 0 ? kNoQuote : bid, ask = move > 0 ? kNoQuote : ask;
  if (absolute(ctx.account.local.position) + params.size * params.levels > cap) count_cut(ctx, cap);
  const LastQuotes& last = ctx.account.quotes;
  if (params.requote) bid = kept_or_moved(ctx, +1, last.bid, bid), ask = kept_or_moved(ctx, -1, last.ask, ask);
  return {bid, ask, params.size, params.size};
}

inline void set_quotes(StrategyContext& ctx, int64_t now, const Quotes& wanted, int64_t cap) {
  LastQuotes& last = ctx.account.quotes;
  const auto is_stale = [&](int64_t price, int64_t before) {
    return !last.up_to_date || price != before || cap != last.cap;
  };
  if (is_stale(wanted.bid, last.bid)) update_ladder(ctx, now, +1, wanted.bid, wanted.bid_lots, cap);
  if (is_stale(wanted.ask, last.ask)) update_ladder(ctx, now, -1, wanted.ask, wanted.ask_lots, cap);
  last = {true, wanted.bid, wanted.ask, cap};
}

}  // namespace leadline::sim

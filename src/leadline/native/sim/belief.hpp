// What the strategy knows of its account: fills, once their news has arrived, and the round trips that they close.
#pragma once

#include "state.hpp"

namespace leadline::sim {

inline double profit_at(const Belief& belief, int64_t mid) {
  return (double(belief.cash) + double(belief.position) * double(mid)) - belief.fees;
}

// p - (1 - p) / b, from a prior of two wins and two losses, each pair worth a hundredth of the first equity.
inline void close_round_trip(Belief& belief, double profit, double equity) {
  const double gain = profit - belief.profit_at_entry;
  belief.profit_at_entry = profit;
  belief.wins += gain > 0, belief.won += most(gain, 0.0);
  belief.losses += gain <= 0, belief.lost += most(-gain, 0.0);
  const double wins = belief.wins + 2, losses = belief.losses + 2, p = wins / (wins + losses);
  const double b = ((belief.won + 0.01 * equity) / wins) / ((belief.lost + 0.01 * equity) / losses);
  belief.kelly = p - (1 - p) / b;
}

inline void believe(Desk& desk, Order& order, int64_t now, int64_t mid) {
  Belief& belief = desk.account.belief;
  const News news = order.first_news;
  order.first_news = order.later_news, order.later_news = {};
  order.believed_left -= news.lots, desk.account.quotes.settled = false;

  const int64_t before = belief.position;
  belief.position += order.side * news.lots, belief.cash -= order.side * news.value, belief.fees += news.fee;
  if (sign(belief.position) == sign(before)) return;
  belief.entered_ts = now, belief.best_mid = mid, belief.has_stop = false;
  if (!before) return;
  // The lots that went past flat, and their share of the fee, belong to the next round trip.
  const double share = double(absolute(belief.position)) / double(news.lots);
  const double reopened = double(order.side) * share * double(news.value) + share * news.fee;
  close_round_trip(belief, (double(belief.cash) + reopened) - belief.fees, desk.terms.equity);
}

// Takes in the news that has arrived by `now`, and frees the slots of orders that are known to have ended.
inline void hear(Desk& desk, int64_t now, int64_t mid) {
  Account& account = desk.account;
  if (account.next_news_ts > now) return;
  int kept = 0;
  account.next_news_ts = kNever, account.quotes.settled = false;
  for (int i = 0; i < int(account.working); ++i) {
    Order& order = desk.orders[i];
    while (order.first_news.lots && order.first_news.ts <= now) believe(desk, order, now, mid);
    if (order.end_known_ts <= now) continue;
    account.next_news_ts =
        least(account.next_news_ts, order.first_news.lots ? order.first_news.ts : order.end_known_ts);
    if (kept != i) desk.orders[kept] = order;
    ++kept;
  }
  account.working = kept;
}

// The lots on one side that may still fill, for all that the strategy knows.
inline int64_t open_lots(const Desk& desk, int64_t side) {
  int64_t lots = 0;
  for (int i = 0; i < int(desk.account.working); ++i) {
    if (desk.orders[i].side == side) lots += desk.orders[i].believed_left;
  }
  return lots;
}

}  // namespace leadline::sim

// The running statistics by which a sweep ranks its accounts. They equal those that trading/metrics.py takes from
// fills.
#pragma once

#include "money.hpp"

namespace leadline::sim {

inline void count_fill(Performance& performance, int64_t before, int64_t after) {
  performance.round_trips += before && sign(after) != sign(before);
  performance.max_position = max(performance.max_position, absolute(after));
  performance.is_marked = false;
}

// Marks the account as it stood after its last event. That ends a sample if the next lies in another interval.
inline void mark_to_market(StrategyContext& ctx, int64_t next_ts) {
  Performance& performance = *ctx.performance;
  const Account& account = ctx.account;
  if (!performance.is_marked || (account.exchange.position && account.last_mid != performance.mid)) {
    performance.is_marked = true, performance.mid = account.last_mid;
    performance.profit = true_profit(ctx, account.last_mid);
    performance.peak = max(performance.peak, performance.profit);
    performance.max_drawdown = max(performance.max_drawdown, performance.peak - performance.profit);
  }
  if (next_ts < performance.sample_end_ts) return;
  const int64_t sample_ns = ctx.params.sample_ns;
  if (next_ts / sample_ns != account.last_ts / sample_ns) {
    const double change = performance.profit - performance.sampled_profit;
    performance.sampled_profit = performance.profit, performance.squares += change * change, ++performance.samples;
  }
  performance.sample_end_ts = next_ts == kNever ? 0 : (next_ts / sample_ns + 1) * sample_ns;
}

}  // namespace leadline::sim

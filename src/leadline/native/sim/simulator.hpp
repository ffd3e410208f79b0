// The rules of trading, for the CPU and the GPU alike. docs/simulator.md states them.
//
// At each event: messages and trades that came before it take their turns on the last book, resting orders meet the
// new one, the execution reports that are due reach the strategy, the risk rules apply, and the strategy decides.
#pragma once

#include "agent_actions.hpp"
#include "bar_matching.hpp"
#include "book_matching.hpp"
#include "strategies.hpp"

namespace leadline::sim {

constexpr int64_t kStrategySlots = 5;           // two quotes a side, and an exit
constexpr int64_t kLastBookNs = 1'000'000'000;  // how long a foreseen end's last book still serves a table's orders

// When the last book stopped showing what an order could get, if it did. Such an order waits for the next book.
struct StaleBook {
  int64_t outage_ts, taker_ts, next_book_ts;  // the second is for orders that would take, on a sampled book
};

// Delivers the orders and cancels that reach the exchange before `now`.
// `view` is the book that stood until then, or the bar that has just closed.
template <typename View>
void process_arrivals(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view, StaleBook stale) {
  Account& account = ctx.account;
  const int64_t before_ts = View::kIsBar ? account.last_ts + 1 : now;
  for (bool more = true; more;) {  // a table's orders go one by one, so that few are ever in flight
    const TableOrder* next = batch.order_table + account.next_table_row;
    more = account.next_table_row < batch.table_rows && next->ts + ctx.params.latency_ns < before_ts;
    if (more) {
      ++account.next_table_row;
      const int64_t price = next->type == kMarket ? 0 : next->price;
      if (Order* order = send_order(ctx, next->ts, next->side, next->lots, next->type, price)) {
        order->id = account.next_table_row;
        if (next->cancel_ts != kNever) cancel_order(ctx, *order, next->cancel_ts);
      }
    }
    deliver_messages(ctx, more ? next->ts + ctx.params.latency_ns + 1 : before_ts, [&](Order& order) {
      if constexpr (View::kIsBar) {
        arrive(ctx, order, now, view);
      } else if (order.arrival_ts >= stale.outage_ts) {
        count_wait(ctx, order), wait_for_book(ctx, order, stale.next_book_ts);
      } else if (order.arrival_ts >= stale.taker_ts && would_take(order, view)) {
        wait_for_book(ctx, order, stale.next_book_ts);
      } else {
        arrive(ctx, order, view);
      }
    });
    if (more) process_reports(ctx, now, View::kIsBar ? view.mid() : account.last_mid);
  }
}

// Takes the messages and the trades since the last book in the order of their times.
template <typename View>
void process_arrivals_and_trades(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& last,
                                 const Trades& trades, int64_t outage_ts) {
  const Account& account = ctx.account;
  if (trades.begin == trades.end && account.next_message_ts >= now && !batch.table_rows) return;  // as most often
  // Had a sample been due sooner, it would have shown the last book again.
  const int64_t taker_ts = batch.sample_ns ? max(account.last_ts + 1, now - batch.sample_ns) : kNever;
  for (int64_t i = trades.begin;; ++i) {
    const int64_t ts = i < trades.end ? max(now - trades.lead_ns[i], account.last_ts) : now;
    process_arrivals(ctx, batch, ts, last, {outage_ts, taker_ts, now});
    if (i >= trades.end) return;
    if (!account.working) continue;
    const int64_t aggressor = aggressor_of(trades, i, account.last_mid);
    match_trade(ctx, ts, aggressor, trades.price_nanos[i], trades.size[i], trades.tick_nanos);
  }
}

inline void open_segment(StrategyContext& ctx, const SimBatch& batch, int64_t now, int64_t mid, int64_t first_price) {
  Account& account = ctx.account;
  for (; account.next_table_row < batch.table_rows; ++account.next_table_row, ++account.counts.outside_segments) {
    if (batch.order_table[account.next_table_row].ts + ctx.params.latency_ns >= now) break;
  }
  account.in_segment = true, account.last_ts = now, account.last_mid = mid;
  account.intent = {}, account.strategy_state = {}, account.strategy_state.first_mid = mid;
  account.atr = {0, 0, now + ctx.params.atr_ns, first_price, first_price};
}

// Every order ends. With `flat_at_end`, an end that was foreseen also closes the position, on the last book or close.
template <typename View>
void close_segment(StrategyContext& ctx, const SimBatch& batch, const View& last, bool is_foreseen) {
  Account& account = ctx.account;
  const int64_t now = account.last_ts;
  if constexpr (!View::kIsBar) {
    const int64_t until_ts = batch.table_rows ? min(batch.next_segment_ts, now + kLastBookNs + 1) : now + 1;
    if (is_foreseen) process_arrivals(ctx, batch, until_ts, last, {kNever, kNever, kNever});
  }
  for (int i = 0; i < int(account.working); ++i) {
    if (ctx.orders[i].status != kEnded) cancel_order(ctx, ctx.orders[i], now);
  }
  end_all_orders(ctx, now);
  const int64_t entered_ts = account.local.entered_ts;
  process_reports(ctx, kNever - 1, last.mid());
  if (account.local.entered_ts != entered_ts) account.local.entered_ts = now;
  if (ctx.params.flat_at_end && is_foreseen) {
    exit_at_once(ctx, now, last.mid(), kSegmentEnd, [&](Order& order) { fill_at_once(ctx, order, now, last); });
  }
  account.in_segment = account.consumed_levels = account.risk.blocked_side = 0;
}

template <typename View>
void update_atr(StrategyContext& ctx, int64_t now, const View& view) {
  AverageTrueRange& atr = ctx.account.atr;
  if constexpr (View::kIsBar) {
    widen_period(atr, view.high(), view.low());
    finish_period(atr, view.mid());
  } else {
    if (now >= atr.until_ts) finish_period(atr, ctx.account.last_mid), atr.until_ts = now + ctx.params.atr_ns;
    widen_period(atr, view.mid(), view.mid());
  }
}

// Processes an event up to the strategy's decision. Returns what `apply_risk_rules` does.
template <typename View>
int64_t process_event(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view, const Trades& trades,
                      const StrategyInput& input) {
  const int64_t mid = view.mid();
  if constexpr (View::kIsBar) ctx.bar_lots = fillable_lots(ctx.params, view);
  if (ctx.account.in_segment) {
    if constexpr (View::kIsBar) {
      process_arrivals(ctx, batch, now, view, {});
    } else {
      process_arrivals_and_trades(ctx, batch, now, View{view.row - View::kWidth}, trades, input.outage_ts);
    }
    match_event(ctx, now, view);
    process_reports(ctx, now, mid);
  } else if constexpr (View::kIsBar) {
    open_segment(ctx, batch, now, mid, view.open());
  } else {
    open_segment(ctx, batch, now, mid, mid);
  }
  if (input.strategy == kOrderTable) return kRiskOverride;
  update_atr(ctx, now, view);
  return apply_risk_rules(ctx, now, mid);
}

template <typename View>
void decide(StrategyContext& ctx, int64_t now, const View& view, const Trades& trades, const StrategyInput& input,
            int64_t cap) {
  Account& account = ctx.account;
  if (input.strategy == kMaker) {
    if (cap != kRiskOverride) quote(ctx, now, view, input.move, cap);
  } else if (input.strategy == kAgent) {
    execute_action(ctx, now, view, input.target, cap);
  } else if (input.strategy != kOrderTable) {
    int64_t& target = account.strategy_state.target;
    target = choose_target(ctx, now, view, trades, input);
    if (sign(target) != account.risk.blocked_side) account.risk.blocked_side = 0;
    if (cap != kRiskOverride) trade_to_target(ctx, now, view, target, cap, input.strategy == kTaker);
  }
  account.last_ts = now, account.last_mid = view.mid(), ++account.strategy_state.events;
}

template <typename View>
void step(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view, const Trades& trades,
          const StrategyInput& input) {
  decide(ctx, now, view, trades, input, process_event(ctx, batch, now, view, trades, input));
}

// Runs one of the batch's accounts. The caller may hold its state and its orders in faster memory than the batch's.
template <template <typename> class ViewOf, typename Number>
void run_account(const SimBatch& batch, int64_t index, const AccountParams& params, Account& account, Order* orders) {
  using View = ViewOf<Number>;
  Journal journal = {batch.journal + index * batch.journal_capacity, batch.journal_capacity, 0,
                     batch.records_orders != 0};
  Journal no_journal = {};
  const int64_t slot = index * (1 + batch.members), first_member = slot + 1;
  StrategyContext ctx = {params, account, orders, batch.slots, batch.consumed + slot * kConsumedSlots, journal, 0};
  const auto member_context = [&](int64_t member) -> StrategyContext {
    const int64_t at = first_member + member;
    ConsumedLiquidity* consumed = batch.consumed + at * kConsumedSlots;
    return {params, batch.accounts[at], batch.orders + at * batch.slots, batch.slots, consumed, no_journal, 0};
  };
  const auto view_at = [&](int64_t row) { return View{static_cast<const Number*>(batch.values) + row * View::kWidth}; };

  Trades trades = {batch.trade_price_nanos, batch.trade_size, batch.trade_lead_ns, batch.trade_side, 0, 0,
                   batch.tick_nanos};
  const auto event_of = [&](int64_t trade) { return trade < batch.trades ? batch.trade_event[trade] : kNever; };
  int64_t next_trade_event = event_of(0);
  for (int row = int(batch.overlap); row < int(batch.rows); ++row) {
    ctx.event = batch.first_event + row;
    for (trades.begin = trades.end; next_trade_event <= ctx.event;) next_trade_event = event_of(++trades.end);
    const int64_t now = batch.ts[row];
    const float* moves = batch.moves + row * batch.columns;
    StrategyInput input = {Strategy(params.strategy), batch.columns ? moves[params.signal_column] : 0,
                           batch.targets ? batch.targets[row] : 0, batch.outage_ts ? batch.outage_ts[row] : kNever};
    for (int64_t member = 0; member < batch.members; ++member) {
      StrategyContext shadow = member_context(member);
      step(shadow, batch, now, view_at(row), trades, {kTaker, moves[member], 0, input.outage_ts});
      const double profit = profit_at(shadow.account.local, shadow.account.last_mid);
      sample_return(shadow.account.returns, now, params.sample_ns, profit);
      account.overflowed |= shadow.account.overflowed;
    }
    if (batch.members) input.target = ensemble_target(batch.accounts + first_member, batch.members);
    step(ctx, batch, now, view_at(row), trades, input);
  }

  if (batch.next_segment_ts >= 0 && account.in_segment) {
    ctx.event = batch.first_event + batch.rows - 1;
    for (int64_t member = 0; member < batch.members; ++member) {
      StrategyContext shadow = member_context(member);
      close_segment(shadow, batch, view_at(batch.rows - 1), batch.end_is_foreseen);
    }
    close_segment(ctx, batch, view_at(batch.rows - 1), batch.end_is_foreseen);
  }
  batch.journal_counts[index] = journal.count;
}

}  // namespace leadline::sim

// The rules of trading, for the CPU and the GPU alike. docs/simulator.md states them.
//
// At each event: messages and trades that came before it take their turns on the last book, resting orders meet the
// new one, the execution reports that are due reach the strategy, the risk rules apply, and the strategy decides.
#pragma once

#include "agent_actions.hpp"
#include "bar_matching.hpp"
#include "book_matching.hpp"
#include "maker.hpp"
#include "parked_orders.hpp"
#include "strategies.hpp"
#include "user_strategy.hpp"

namespace leadline::sim {

constexpr int64_t kStrategySlots = maker_slots(1);
constexpr int64_t kLastBookNs = 1'000'000'000;  // how long a foreseen end's last book still serves a table's orders

// When the last book stopped showing what an order could get, if it did. Such an order waits for the next book.
struct StaleBook {
  int64_t outage_ts, taker_ts, next_book_ts;  // the second is for orders that would take, on a sampled book
};

// Delivers the orders and cancels that reach the exchange before `now`.
// `view` is the book that stood until then, or the bar that has just closed.
template <typename View>
inline void process_arrivals(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view,
                             StaleBook stale) {
  Account& account = ctx.account;
  const int64_t before_ts = View::kIsBar ? account.last_ts + 1 : now;
  for (bool more = true; more;) {  // a table's orders go one by one, and wait there, so that few are ever in flight
    const TableOrder* next = batch.order_table + account.next_table_row;
    more = batch.table_rows && account.next_table_row < batch.table_rows;  // the first lets a kernel drop all this
    const int64_t arrival_ts =
        more ? max(next->ts + ctx.params.latency_ns, View::kIsBar ? 0 : account.last_ts) : kNever;
    more = more && arrival_ts < min(before_ts, stale.outage_ts);
    if (more) {
      ++account.next_table_row;
      const int64_t price = next->type == kMarket ? 0 : next->price;
      if (Order* order = send_order(ctx, next->ts, next->side, next->lots, next->type, price)) {
        if (next->cancel_ts != kNever) cancel_order(ctx, *order, next->cancel_ts);
        if (order->arrival_ts < arrival_ts) count_wait(ctx, *order), wait_for_book(ctx, *order, arrival_ts);
      }
    }
    deliver_messages(ctx, more ? arrival_ts + 1 : before_ts, [&](Order& order) {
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
    if (more && ctx.parked_slots) park_orders(ctx, arrival_ts, view);
  }
}

inline void pay_funding(StrategyContext& ctx, int64_t now, const Print& print, int64_t tick_nanos) {
  pay_funding(ctx, now - print.lead_ns, print.funding_rate, 2 * double(print.price_nanos) / double(tick_nanos));
}

// Takes the messages and the prints since the last book in the order of their times.
template <typename View>
inline void process_arrivals_and_prints(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& last,
                                        const Prints& prints, int64_t outage_ts) {
  const Account& account = ctx.account;
  if (prints.begin == prints.end && account.next_message_ts >= now && !batch.table_rows) return;  // as most often
  // Had a sample been due sooner, it would have shown the last book again.
  const int64_t taker_ts = batch.sample_ns ? max(account.last_ts + 1, now - batch.sample_ns) : kNever;
  for (const Print* print = prints.begin;; ++print) {
    const int64_t ts = print != prints.end ? max(now - print->lead_ns, account.last_ts) : now;
    process_arrivals(ctx, batch, ts, last, {outage_ts, taker_ts, now});
    if (print == prints.end) return;
    if (!print->size) {
      pay_funding(ctx, now, *print, prints.tick_nanos);
    } else if (const int64_t aggressor = aggressor_of(*print, prints.tick_nanos, account.last_mid)) {
      if (ctx.parked_slots) {
        unpark_orders(ctx, -aggressor, ts, [&](const Order& order) {
          return order.side > 0 ? print->price_nanos <= order.price * prints.tick_nanos
                                : print->price_nanos >= order.price * prints.tick_nanos;
        });
      }
      match_trade(ctx, ts, aggressor, *print, prints);
    }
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
  ctx.shortcuts = {};
}

// Every order ends. With `flat_at_end`, an end that was foreseen also closes the position, on the last book or close.
template <typename View>
inline void close_segment(StrategyContext& ctx, const SimBatch& batch, const View& last, bool is_foreseen) {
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
  account.parked_bids = account.parked_asks = 0;
  if (ctx.user.account) close_all_slots(ctx.user);
  if (ctx.performance) mark_to_market(ctx, kNever);
}

template <typename View>
inline void update_atr(StrategyContext& ctx, int64_t now, const View& view) {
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
inline int64_t process_event(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view,
                             const Prints& prints, const StrategyInput& input) {
  const int64_t mid = view.mid();
  if constexpr (View::kIsBar) ctx.bar_lots = fillable_lots(ctx.params, view);
  const bool continues = ctx.account.in_segment;
  if (continues) {
    if constexpr (View::kIsBar) {
      process_arrivals(ctx, batch, now, view, {kNever, kNever, kNever});
    } else {
      process_arrivals_and_prints(ctx, batch, now, View{view.row - View::kWidth}, prints, input.outage_ts);
    }
    const int64_t before_ts = View::kIsBar ? ctx.account.last_ts + 1 : now;
    for (int side = -1; ctx.parked_slots && side <= 1; side += 2) {
      unpark_orders(ctx, side, before_ts, [&](const Order& order) { return view.reaches(order); });
    }
    if constexpr (View::kIsBar) {
      match_event(ctx, now, view);
    } else {  // a closure is an outage from one event to the next
      match_event(ctx, now, view, input.changes, input.outage_ts == ctx.account.last_ts);
    }
    process_reports(ctx, now, mid);
    if (ctx.parked_slots) park_orders(ctx, before_ts, view);
  } else if constexpr (View::kIsBar) {
    open_segment(ctx, batch, now, mid, view.open());
  } else {
    open_segment(ctx, batch, now, mid, mid);
  }
  // Funding within a bar falls on the position at its close, and within a break on the one that was carried.
  for (const Print* print = prints.begin; (View::kIsBar || !continues) && print != prints.end; ++print) {
    if (!print->size) pay_funding(ctx, now, *print, prints.tick_nanos);
  }
  if (input.strategy == kOrderTable) return kRiskOverride;
  Shortcuts& known = ctx.shortcuts;
  if (View::kIsBar || mid != ctx.account.last_mid || now >= known.cap_until_ts) {
    update_atr(ctx, now, view);
    known.cap = apply_risk_rules(ctx, now, mid), known.cap_until_ts = cap_holds_until(ctx, known.cap);
  }
  return known.cap;
}

template <typename View>
inline void decide(StrategyContext& ctx, int64_t now, const View& view, const Prints& prints,
                   const StrategyInput& input, int64_t cap) {
  Account& account = ctx.account;
  if (ctx.user.account) {
    run_user_strategy(ctx, now, view, cap);
  } else if (input.strategy == kMaker || (input.strategy == kAgent && accept_quotes(account.intent, input.target))) {
    if (cap != kRiskOverride) {
      const bool is_maker = input.strategy == kMaker;
      set_quotes(ctx, now, is_maker ? maker_quotes(ctx, view, input.move, cap) : agent_quotes(ctx, view), cap);
    }
  } else if (input.strategy == kAgent) {
    execute_action(ctx, now, view, input.target, cap);
  } else if (input.strategy != kOrderTable) {
    int64_t& target = account.strategy_state.target;
    target = choose_target(ctx, now, view, prints, input);
    if (sign(target) != account.risk.blocked_side) account.risk.blocked_side = 0;
    if (cap != kRiskOverride) trade_to_target(ctx, now, view, target, cap, input.strategy == kTaker);
  }
  account.last_ts = now, account.last_mid = view.mid(), ++account.strategy_state.events;
}

template <typename View>
inline void step(StrategyContext& ctx, const SimBatch& batch, int64_t now, const View& view, const Prints& prints,
                 const StrategyInput& input) {
  decide(ctx, now, view, prints, input, process_event(ctx, batch, now, view, prints, input));
}

inline UserContext user_context(const SimBatch& batch, int64_t index, TakerOrder* takers, double* row) {
  const UserLayout* layout = batch.layout;
  if (!layout) return {};
  return {layout,
          batch.user_accounts + index,
          batch.user_slots + index * layout->slots,
          takers,
          batch.user_params + index * layout->param_words,
          batch.user_states + index * layout->state_words,
          row,
          nullptr};
}

// Runs one of the batch's accounts. The caller may hold its state and its orders in faster memory than the batch's.
template <template <typename> class ViewOf, typename Number>
inline void run_account(const SimBatch& batch, int64_t index, const AccountParams& params, Account& account,
                        Order* orders, ConsumedLiquidity* consumed, Performance* performance, const UserContext& user) {
  using View = ViewOf<Number>;
  Journal journal = {batch.journal + index * batch.journal_capacity, batch.journal_capacity, 0,
                     batch.records_orders != 0};
  Journal no_journal = {};
  const int64_t first_member = index * (1 + batch.members) + 1;
  StrategyContext ctx = {params, account, orders, batch.slots, consumed, journal, 0, batch.parked_slots};
  ctx.performance = performance, ctx.user = user;
  if (params.strategy == kMaker) ctx.slots = maker_slots(params.levels);  // whatever the other accounts need
  const auto member_context = [&](int64_t member) -> StrategyContext {
    const int64_t at = first_member + member;
    ConsumedLiquidity* taken = batch.consumed + at * kConsumedSlots;
    return {params, batch.accounts[at], batch.orders + at * batch.slots, batch.slots, taken, no_journal, 0};
  };
  const auto view_at = [&](int64_t row) { return View{static_cast<const Number*>(batch.values) + row * View::kWidth}; };

  Prints prints = {batch.prints, batch.prints, batch.matched, batch.tick_nanos};
  const auto event_of = [&](const Print* print) {
    return print != batch.prints + batch.print_count ? print->event : kNever;
  };
  int64_t next_print_event = event_of(batch.prints);
  for (int row = int(batch.overlap); row < int(batch.rows); ++row) {
    ctx.event = batch.first_event + row;
    for (prints.begin = prints.end; next_print_event <= ctx.event;) next_print_event = event_of(++prints.end);
    const int64_t now = batch.ts[row];
    if (performance && account.in_segment) mark_to_market(ctx, now);
    if (user.account) {
#ifdef __CUDACC_RTC__
      ctx.user.row = const_cast<double*>(batch.user_rows) + row * user.layout->row_width;
#else
      describe_event(*user.layout, view_at(row), batch.user_rows + row * user.layout->inputs, user.row);
      if (*batch.interrupted) return;
      const int64_t address = ctx.event < batch.python_from ? batch.compiled_address : batch.python_address;
      ctx.user.function = reinterpret_cast<UserFunction>(address);
#endif
    }
    const float* moves = batch.moves + row * batch.columns;
    StrategyInput input = {Strategy(params.strategy), batch.columns ? moves[params.signal_column] : 0,
                           batch.targets ? batch.targets[row] : 0, batch.outage_ts ? batch.outage_ts[row] : kNever,
                           batch.changes ? batch.changes[row] : kAnyChange};
    for (int64_t member = 0; member < batch.members; ++member) {
      StrategyContext shadow = member_context(member);
      step(shadow, batch, now, view_at(row), prints, {kTaker, moves[member], 0, input.outage_ts});
      const double profit = known_profit(shadow, shadow.account.last_mid);
      sample_return(shadow.account.returns, now, params.sample_ns, profit);
      account.overflowed |= shadow.account.overflowed;
    }
    if (batch.members) input.target = ensemble_target(batch.accounts + first_member, batch.members);
    step(ctx, batch, now, view_at(row), prints, input);
    if (user.account && user.account->failed) return;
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

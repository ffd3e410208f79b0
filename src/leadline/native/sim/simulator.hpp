// The rules of trading, for the CPU and the GPU alike. docs/simulator.md states them.
//
// At each event: messages that arrived before it meet the last book, resting orders meet the event, the strategy hears
// what news is due, the risk rules look, and then the strategy decides.
#pragma once

#include "agent.hpp"
#include "bar_rules.hpp"
#include "book_rules.hpp"
#include "strategies.hpp"

namespace leadline::sim {

constexpr int64_t kStrategySlots = 5;           // two quotes a side, and an exit
constexpr int64_t kLastBookNs = 1'000'000'000;  // how long a segment's last book still serves a file's orders

// The clock has reached `now`, and `view` is the book that stood until then, or the bar that has just closed.
template <typename View>
void catch_up(Desk& desk, const Job& job, int64_t now, const View& view, int64_t outage_ts) {
  Account& account = desk.account;
  const int64_t before_ts = View::kIsBar ? account.last_ts + 1 : now;
  for (bool more = true; more;) {  // a file's orders go one by one, so that few are ever in flight
    const FileOrder* next = job.file + account.next_file_order;
    more = account.next_file_order < job.file_orders && next->ts + desk.terms.latency_ns < before_ts;
    if (more) {
      ++account.next_file_order;
      const int64_t price = next->type == kMarket ? 0 : next->price;
      if (Order* order = send(desk, next->ts, next->side, next->lots, next->type, price)) {
        order->id = account.next_file_order;
        if (next->cancel_ts != kNever) cancel(desk, *order, next->cancel_ts);
      }
    }
    deliver(desk, more ? next->ts + desk.terms.latency_ns + 1 : before_ts, [&](Order& order) {
      if constexpr (View::kIsBar) {
        arrive(desk, order, now, view);
      } else if (order.arrival_ts >= outage_ts) {
        wait_for_book(desk, order, now);
      } else {
        arrive(desk, order, view);
      }
    });
    if (more) hear(desk, now, View::kIsBar ? view.mid() : account.last_mid);
  }
}

inline void open_segment(Desk& desk, const Job& job, int64_t now, int64_t mid, int64_t first_price) {
  Account& account = desk.account;
  for (; account.next_file_order < job.file_orders; ++account.next_file_order, ++account.counts.outside) {
    if (job.file[account.next_file_order].ts + desk.terms.latency_ns >= now) break;
  }
  account.in_segment = true, account.last_ts = now, account.last_mid = mid;
  account.plan = {}, account.memory = {}, account.memory.first_mid = mid;
  account.range = {0, 0, now + desk.terms.atr_ns, first_price, first_price};
}

// Every order ends. With the rule on, the position is closed on the last book, or at the last close.
template <typename View>
void close_segment(Desk& desk, const Job& job, const View& last) {
  Account& account = desk.account;
  const int64_t now = account.last_ts;
  if constexpr (!View::kIsBar) {
    catch_up(desk, job, job.file_orders ? least(job.next_segment_ts, now + kLastBookNs + 1) : now + 1, last, kNever);
  }
  for (int i = 0; i < int(account.working); ++i) {
    if (desk.orders[i].stage != kEnded) cancel(desk, desk.orders[i], now);
  }
  end_all(desk, now);
  const int64_t entered_ts = account.belief.entered_ts;
  hear(desk, kNever - 1, last.mid());
  if (account.belief.entered_ts != entered_ts) account.belief.entered_ts = now;
  if (desk.terms.flat_at_end) {
    exit_at_once(desk, now, last.mid(), kSegmentEnd, [&](Order& order) { fill_at_once(desk, order, now, last); });
  }
  account.in_segment = account.used_levels = account.guard.barred_side = 0;
}

template <typename View>
void track_range(Desk& desk, int64_t now, const View& view) {
  TrueRange& range = desk.account.range;
  if constexpr (View::kIsBar) {
    widen_range(range, view.worst(-1), view.worst(+1));
    finish_period(range, view.mid());
  } else {
    if (now >= range.until_ts) finish_period(range, desk.account.last_mid), range.until_ts = now + desk.terms.atr_ns;
    widen_range(range, view.mid(), view.mid());
  }
}

// An event up to the strategy's turn. Returns what `supervise` does.
template <typename View>
int64_t observe(Desk& desk, const Job& job, int64_t now, const View& view, const Trades& trades, const Advice& advice) {
  const int64_t mid = view.mid();
  if (desk.account.in_segment) {
    catch_up(desk, job, now, View::kIsBar ? view : View{view.row - View::kWidth}, advice.outage_ts);
    meet_event(desk, now, view, trades);
    hear(desk, now, mid);
  } else if constexpr (View::kIsBar) {
    open_segment(desk, job, now, mid, view.open());
  } else {
    open_segment(desk, job, now, mid, mid);
  }
  if (advice.strategy == kFile) return kOverruled;
  track_range(desk, now, view);
  return supervise(desk, now, mid);
}

template <typename View>
void decide(Desk& desk, int64_t now, const View& view, const Trades& trades, const Advice& advice, int64_t cap) {
  Account& account = desk.account;
  if (advice.strategy == kMaker) {
    if (cap != kOverruled) quote(desk, now, view, advice.move, cap);
  } else if (advice.strategy == kAgent) {
    follow_plan(desk, now, view, advice.target, cap);
  } else if (advice.strategy != kFile) {
    account.memory.target = choose_target(desk, now, view, trades, advice);
    if (sign(account.memory.target) != account.guard.barred_side) account.guard.barred_side = 0;
    if (cap != kOverruled) pursue(desk, now, view, account.memory.target, cap, advice.strategy == kTaker);
  }
  account.last_ts = now, account.last_mid = view.mid(), ++account.memory.events;
}

template <typename View>
void step(Desk& desk, const Job& job, int64_t now, const View& view, const Trades& trades, const Advice& advice) {
  decide(desk, now, view, trades, advice, observe(desk, job, now, view, trades, advice));
}

// Runs one of the job's accounts. The caller may hold its state and its orders in faster memory than the job's.
template <template <typename> class ViewOf, typename Number>
void run_account(const Job& job, int64_t index, const Terms& terms, Account& account, Order* orders) {
  using View = ViewOf<Number>;
  Journal journal = {job.journal + index * job.journal_capacity, job.journal_capacity, 0, job.keeps_orders != 0};
  Journal unkept = {};
  const int64_t own = index * (1 + job.members), first_member = own + 1;
  Desk desk = {terms, account, orders, job.slots, job.used + own * kUsedSlots, journal, 0};
  const auto member_desk = [&](int64_t member) -> Desk {
    const int64_t at = first_member + member;
    return {terms, job.accounts[at], job.orders + at * job.slots, job.slots, job.used + at * kUsedSlots, unkept, 0};
  };
  const auto view_at = [&](int64_t row) { return View{static_cast<const Number*>(job.values) + row * View::kWidth}; };

  Trades trades = {job.trade_price_nanos, job.trade_size, job.trade_side, 0, 0, job.tick_nanos};
  const auto event_of = [&](int64_t trade) { return trade < job.trades ? job.trade_event[trade] : kNever; };
  int64_t next_trade_event = event_of(0);
  for (int row = int(job.first); row < int(job.rows); ++row) {
    desk.event = job.offset + row;
    for (trades.begin = trades.end; next_trade_event <= desk.event;) next_trade_event = event_of(++trades.end);
    const int64_t now = job.ts[row];
    const float* moves = job.moves + row * job.columns;
    Advice advice = {Strategy(terms.strategy), job.columns ? moves[terms.column] : 0,
                     job.targets ? job.targets[row] : 0, job.outage_ts ? job.outage_ts[row] : kNever};
    for (int64_t member = 0; member < job.members; ++member) {
      Desk paper = member_desk(member);
      step(paper, job, now, view_at(row), trades, {kTaker, moves[member], 0, advice.outage_ts});
      const double profit = profit_at(paper.account.belief, paper.account.last_mid);
      sample_return(paper.account.returns, now, terms.sample_ns, profit);
      account.overflowed |= paper.account.overflowed;
    }
    if (job.members) advice.target = blended_target(job.accounts + first_member, job.members);
    step(desk, job, now, view_at(row), trades, advice);
  }

  if (job.next_segment_ts >= 0 && account.in_segment) {
    desk.event = job.offset + job.rows - 1;
    for (int64_t member = 0; member < job.members; ++member) {
      Desk paper = member_desk(member);
      close_segment(paper, job, view_at(job.rows - 1));
    }
    close_segment(desk, job, view_at(job.rows - 1));
  }
  job.journal_counts[index] = journal.count;
}

}  // namespace leadline::sim

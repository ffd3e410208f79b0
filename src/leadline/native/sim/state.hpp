// An account's terms and state. Every field has eight bytes, and all zeros is a new account.
//
// A side is +1 to buy and -1 to sell. Sizes count lots, and an order's price ticks. Mids and fill prices count half
// ticks, and cash half ticks times lots. layout.hpp names each field for Python, and sim/codes.py each enum.
#pragma once

#include "basics.hpp"

namespace leadline::sim {

enum Type : int64_t { kMarket, kLimit, kIoc, kPostOnly };
enum Liquidity : int64_t { kMade, kTaken };
enum Reason : int64_t { kOwnChoice, kBreaker, kMargin, kTrailingStop, kHoldingTime, kSegmentEnd };
enum Strategy : int64_t {
  kTaker,
  kMaker,
  kEnsemble,
  kRandom,
  kMomentum,
  kReversion,
  kVwap,
  kTargets,
  kFile,
  kHold,
  kAgent
};
enum Stage : int64_t { kInFlight, kResting, kEnded };
enum Entry : int64_t { kFill, kSent, kCancelSent };

// A risk rule is off at 0. Each number follows from one setting alone, which a sweep relies on.
struct Terms {
  int64_t latency_ns, response_ns, probabilistic;
  int64_t queue_half_powers;           // or 0 for log(1 + x)
  double fee_per_lot[2], fee_rate[2];  // by Liquidity
  int64_t half_spread, slippage;       // on bars, in half ticks

  int64_t strategy, column, size, seed, lookback, sample_ns, decide_every;
  double threshold, exit_threshold, pull, skew, inventory_skew, per_size, band;

  double equity, margin, breaker, trailing_stop;
  int64_t position_limit, kelly, atr_ns, hold_ns, flat_at_end;
};

// Fills on their way back to the strategy.
struct News {
  int64_t ts, lots, value;
  double fee;
};

struct Order {
  int64_t id, side, type, price, reason, stage;
  int64_t left, believed_left;
  int64_t arrival_ts, cancel_ts, end_known_ts;
  double ahead;
  int64_t shown, traded;  // the size last displayed at the price, and what has traded there since
  News first_news, later_news;
};

// Liquidity that we took from a level, while it displayed `shown`.
struct Used {
  int64_t side, price, shown, lots, out_of_sight;
};

constexpr int64_t kUsedSlots = 2 * kDepth;

// What really happened. Fees follow exactly from the lots and the value, for any rate.
struct Ledger {
  int64_t position, cash, fills, lots[2], value[2];
  double load;  // a bound on every sum above
};

struct Counts {
  int64_t orders, ordered_lots, rejected, outside, waited, capped, barred, lots_beyond_book;
};

// What the strategy has heard so far. Nothing that decides may look at the ledger.
struct Belief {
  int64_t position, cash, entered_ts, best_mid, has_stop, stop;
  double fees, profit_at_entry, wins, losses, won, lost, kelly;
};

struct Guard {
  double peak_profit;
  int64_t stopped_ts, exiting, barred_side;
};

struct TrueRange {
  double mean;
  int64_t periods, until_ts, high, low;
};

// Of a strategy, within a segment.
struct Memory {
  int64_t target, events, first_mid;
  double deviation, usual_deviation, volume, turnover;
};

// What the maker last wanted. Until that changes, or news comes, its orders need no new look.
struct Quotes {
  int64_t settled, bid, ask, cap;
};

// What an agent's last action asked for.
struct Plan {
  int64_t live, target, style, urgency, cross_at_event;
};

struct Returns {
  int64_t until_ts;
  double last_profit, count, sum, squares, sharpe;
};

// It holds no list, so that a GPU thread can keep it in registers.
struct Account {
  int64_t in_segment, overflowed, last_ts, last_mid;
  int64_t working, next_message_ts, next_news_ts, next_file_order, used_levels;
  Ledger ledger;
  Counts counts;
  Belief belief;
  Guard guard;
  TrueRange range;
  Memory memory;
  Quotes quotes;
  Plan plan;
  Returns returns;
};

struct FileOrder {
  int64_t ts, side, lots, type, price, cancel_ts;
};

// `how` is a fill's Liquidity, or an order's Type. `mid` is what a fill's price is judged against.
struct JournalRow {
  int64_t ts, entry, order, side, lots, price, how, reason, mid, event;
};

// It counts on past its capacity, so that the caller can repeat the work with more room.
struct Journal {
  JournalRow* rows;
  int64_t capacity, count;
  bool keeps_orders;
};

// One account at work on one event.
struct Desk {
  const Terms& terms;
  Account& account;
  Order* orders;  // the first `account.working` count; resting ones stand in price-time priority
  int64_t slots;
  Used* used;  // the first `account.used_levels` count
  Journal& journal;
  int64_t event;
};

}  // namespace leadline::sim

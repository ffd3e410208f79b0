// An account's parameters and state. Every field has eight bytes, and all zeros is a new account.
//
// A side is +1 to buy and -1 to sell. Sizes count lots, and an order's price ticks. Mids and fill prices count half
// ticks, and money.hpp defines cash. bindings/sim_layout.hpp names each field for Python, and
// trading/simulator/structs.py each enum.
#pragma once

#include "basics.hpp"

namespace leadline::sim {

enum OrderType : int64_t { kMarket, kLimit, kIoc, kPostOnly };
enum Liquidity : int64_t { kMakerFill, kTakerFill };
enum Reason : int64_t { kByStrategy, kBreaker, kMargin, kTrailingStop, kHoldingTime, kSegmentEnd };
enum Strategy : int64_t {
  kTaker,
  kMaker,
  kEnsemble,
  kRandom,
  kMomentum,
  kMeanReversion,
  kVwap,
  kPositionTable,
  kOrderTable,
  kBuyAndHold,
  kAgent,
  kUser
};
enum OrderStatus : int64_t { kInFlight, kResting, kEnded };
enum JournalKind : int64_t { kFill, kOrderSent, kCancelSent, kFunding, kOrderRested, kOrderEnded, kOrderRejected };

// A risk rule is off at 0. Each number follows from one setting alone, which a sweep relies on.
struct AccountParams {
  int64_t latency_ns, response_ns, probabilistic, order_level, inverse;
  int64_t queue_half_powers;           // or 0 for log(1 + x)
  double fee_per_lot[2], fee_rate[2];  // by Liquidity
  int64_t half_spread, slippage;       // on bars, in half ticks
  double volume_share;                 // the most of a bar's volume that may fill, or 0 for no limit

  int64_t strategy, signal_column, size, seed, lookback, sample_ns, decide_every;
  double threshold, exit_threshold, pull, skew, inventory_skew, inverse_size, band;
  int64_t levels, level_spacing, requote;  // the maker's, the last two in ticks
  double quote_half_spread;                // in ticks, or negative to quote at the touch

  double equity, margin, breaker, trailing_stop;
  int64_t position_limit, kelly, atr_ns, hold_ns, flat_at_end;
};

// Fills that are on their way back to the strategy, which learns of them at `ts`.
struct ExecutionReport {
  int64_t ts, lots, value;
  double paid;  // fees. An inverse contract's cost is no whole number, so it counts here in place of `value`.
};

struct Order {
  int64_t id, side, type, price, reason, status;  // a market order's price is the most levels to take, or 0
  int64_t leaves_qty, local_leaves_qty;           // at the exchange, and as far as the strategy knows
  int64_t arrival_ts, cancel_ts, end_known_ts;
  double queue_ahead;
  int64_t displayed, traded;  // the size last displayed at the price, and what has traded there since
  ExecutionReport first_report, later_report;
};

// Liquidity that we took from a level, which last displayed `displayed`.
struct ConsumedLiquidity {
  int64_t side, price, displayed, lots, beyond_depth;
};

constexpr int64_t kConsumedSlots = 2 * kDepth;
constexpr int64_t kFarPrice = int64_t(1) << 60;

// The account at the exchange. Fees follow exactly from the lots and the value, for any rate.
struct ExchangeState {
  int64_t position, cash, fills, lots[2], value[2];
  double sum_bound;                 // an upper bound on every sum above, to detect overflow
  double funding;                   // paid
  double coin_cash, coin_value[2];  // in place of `cash` and `value`, for an inverse contract
};

struct Counts {
  int64_t orders, ordered_lots, rejected, outside_segments, waited_for_book, blocked, lots_beyond_book;
  int64_t cut_by_volume, cut_by_limit, cut_by_kelly, cut_by_margin;
};

// The account as the strategy knows it, after the response latency. No decision may read the ExchangeState.
struct LocalState {
  int64_t position, cash, entered_ts, best_mid, has_stop, stop;
  double paid;  // funding, and what the reports call so
  double profit_at_entry, wins, losses, won, lost, kelly;
};

struct RiskState {
  double peak_profit;
  int64_t stopped_ts, exiting, blocked_side;  // `exiting` is the Reason of a forced exit under way, or 0
};

struct AverageTrueRange {
  double mean;
  int64_t periods, until_ts, high, low;
};

// What a strategy remembers within a segment.
struct StrategyState {
  int64_t target, events, first_mid;
  double deviation, mean_deviation, volume, turnover;
};

// What a maker last wanted. Until that changes, or a report arrives, its orders need no check.
struct LastQuotes {
  int64_t up_to_date, bid, ask, cap;
};

// What an agent's last action asked for. It is `live` until it has been carried out or overridden.
// An agent that quotes keeps its action in `target`.
struct ActionState {
  int64_t live, target, style, urgency, cross_at_event;
};

struct ReturnStats {
  int64_t until_ts;
  double last_profit, count, sum, squares, sharpe;
};

// An account holds no list, so that a GPU thread can keep it in registers.
struct Account {
  int64_t in_segment, overflowed, last_ts, last_mid;
  int64_t working, next_message_ts, next_report_ts, next_table_row, consumed_levels;
  ExchangeState exchange;
  Counts counts;
  LocalState local;
  RiskState risk;
  AverageTrueRange atr;
  StrategyState strategy_state;
  LastQuotes quotes;
  ActionState intent;
  ReturnStats returns;
  int64_t parked_bids, parked_asks;
};

struct TableOrder {
  int64_t ts, side, lots, type, price, cancel_ts;
};

// `subtype` is a fill's Liquidity, or an order's OrderType. `mid` is what a fill's price is judged against.
struct JournalRow {
  int64_t ts, kind, order, side, lots, price, subtype, reason, mid, event;
  double funding = 0, queue_ahead = 0;
  int64_t slot = -1;
};

// A log of fills, funding and orders. It counts on past its capacity, so that the caller can repeat the work with more
// room.
struct Journal {
  JournalRow* rows;
  int64_t capacity, count;
  bool records_orders;
};

// How a book differs from the one before, as bits. `kPricesMoved` includes a level that came or went. A size that
// changed sets its price's `size_bit`, which other prices share.
constexpr int kEveryEvent = 1, kPricesMoved = 2, kAnyChange = -1;
inline int size_bit(int64_t price) { return 4 << (int(price) & 15); }

// Consumed levels that are out of view. They need no look until the best of them on a side comes back.
struct HiddenLevels {
  int indices = 0;  // a bit for each
  int64_t best_bid = -kFarPrice, best_ask = kFarPrice;
};

// What lets an account skip the work that an event cannot affect. It changes no result, and need not last between
// calls.
struct Shortcuts {
  int orders_watch = kAnyChange, consumed_watch = kAnyChange;  // the changes that can affect them
  HiddenLevels hidden = {};
  int64_t cap = 0, cap_until_ts = -kNever;  // the risk rules' last answer, and until when it holds at the same mid

  void forget_cap() { cap_until_ts = -kNever; }
};

// Money is in the cash unit. `squares` sums the squared change of the profit over each sample.
struct Performance {
  int64_t round_trips, max_position, samples, sample_end_ts, is_marked, mid;
  double profit, peak, max_drawdown, sampled_profit, squares;
};

// The shapes and units of what a user's function reads.
struct UserLayout {
  int64_t slots, horizons, features, param_words, state_words, reads_queue, reads_sizes;
  int64_t inputs, row_width;  // the inputs are the buy and sell volume, the forecasts and the features
  double tick_nanos, lot_nanos, tick_size, lot_size, ticks_per_unit, lots_per_unit, cash_unit, max_ticks;
};

// A slot's `unsent`, if not 0. After a cancel, even the order that is working there is sent again.
enum Request : int64_t { kUnsent = 1, kAfterCancel };

// The user reads the fields up to `queue_ahead`, in the instrument's units. `order` is an id, or 0 if there is none.
struct OrderSlot {
  int64_t open, cancelling, side;
  double price, leaves_qty, filled_qty, queue_ahead;
  int64_t type, price_ticks, lots, filled_lots, order, unsent;
};

struct TakerOrder {
  int64_t type, side, price_ticks, lots;
};

constexpr int kMaxTakers = 8;  // at one event

// `delayed` counts the times that a limit order waited for room, and `dropped` the takers that found none.
struct UserAccount {
  double position, entry_price, pending_qty, entry_worth;
  int64_t pending_lots, slots_used, has_requests, has_unsent, takers, failed, failed_event, delayed, dropped;
};

using UserFunction = int64_t (*)(int64_t ts, double pnl, const void* row, const void* layout, void* account,
                                 void* slots, void* takers, const void* params, void* state);

// `account` is null unless the strategy is a user's.
struct UserContext {
  const UserLayout* layout;
  UserAccount* account;
  OrderSlot* slots;
  TakerOrder* takers;
  const int64_t* params;
  int64_t* state;
  double* row;
  UserFunction function;
};

// All that the rules need to run one account at one event.
struct StrategyContext {
  const AccountParams& params;
  Account& account;
  Order* orders;  // the first `account.working` are in use; resting ones stand in price-time priority
  int64_t slots;
  ConsumedLiquidity* consumed;  // the first `account.consumed_levels` are in use
  Journal& journal;
  int64_t event;
  int64_t parked_slots = 0;  // for each side
  int64_t bar_lots = 0;      // how many more may fill in this bar
  Shortcuts shortcuts = {};
  Performance* performance = nullptr;
  UserContext user = {};
};

}  // namespace leadline::sim

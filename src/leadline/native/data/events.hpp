// The rules that turn updates into events. File reading, live forecasts and paper accounts all use them.
//
// A book is an event if it is two-sided and ordered, with a spread, and if its ten levels changed or a trade printed.
// Trades that come with an unusable book wait for the next event, unless a break or a gap comes first.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "levels.hpp"

namespace leadline {

// What became of an update. Saved streams hold these numbers, and `_core.STATUSES` names them.
enum Status : uint8_t {
  kWaiting,  // no update yet
  kFirst,    // an event that starts a segment
  kNew,      // any other event
  kUnchanged,
  kOneSided,
  kLevelsOutOfOrder,
  kCrossed,
  kInconsistentBar,
  kBadNumber,
  kTimeBackwards,
  kLocked
};

inline bool is_event(Status status) { return status == kFirst || status == kNew; }

// Whether the side has no holes, and its prices move away from the touch: down for bids, up for asks.
template <typename Number>
bool is_ordered(const SideOf<Number>& side, bool is_ask) {
  for (int i = 1; i < kLevels; ++i) {
    const bool outward = is_ask ? side.price[i] > side.price[i - 1] : side.price[i] < side.price[i - 1];
    if (side.size[i] != 0 && (side.size[i - 1] == 0 || !outward)) return false;
  }
  return true;
}

// Returns kNew for a usable book, or else its fault.
template <typename Number>
Status check_book(const LevelsOf<Number>& book) {
  const auto is_empty = [](const SideOf<Number>& side) {
    return std::all_of(side.size, side.size + kLevels, [](Number size) { return size == 0; });
  };
  if (is_empty(book.bid) || is_empty(book.ask)) return kOneSided;
  if (!is_ordered(book.bid, false) || !is_ordered(book.ask, true)) return kLevelsOutOfOrder;
  if (book.bid.price[0] == book.ask.price[0]) return kLocked;
  return book.bid.price[0] > book.ask.price[0] ? kCrossed : kNew;
}

// Moves the best level outward by `step`, which is negative for bids. It joins the next level if it reaches that.
template <typename Number>
void widen(SideOf<Number>& side, Number step) {
  side.price[0] += step;
  if (side.size[1] == 0 || (step > 0 ? side.price[0] < side.price[1] : side.price[0] > side.price[1])) return;
  side.size[1] += side.size[0];
  for (Number* column : {side.price, side.size}) *std::copy(column + 1, column + kLevels, column) = 0;
}

// The waiting trades of files and paper accounts, each kept whole. feed.hpp has a queue that never allocates.
struct TradeQueue {
  using Trades = std::vector<std::array<int64_t, 6>>;  // time, price, size, side, and the range of its matches
  Trades trades;

  void push(int64_t, const Trades& more) { trades.insert(trades.end(), more.begin(), more.end()); }
  void expire(int64_t oldest_ts) {
    const auto is_expired = [=](const auto& trade) { return trade[0] < oldest_ts; };
    trades.erase(std::remove_if(trades.begin(), trades.end(), is_expired), trades.end());
  }
  bool empty() const { return trades.empty(); }
  Trades pop_all() { return std::exchange(trades, {}); }
};

// `Number` is int64_t or double, in any units. `Queue` holds the waiting trades, and has TradeQueue's methods.
template <typename Number, typename Queue>
struct EventBuilder {
  struct Outcome {
    Status status;
    typename Queue::Trades trades = {};  // of the event
    int64_t outage_ts = kUndefined;      // the start of the outage that the event ends
  };

  int64_t gap_ns;                  // a longer silence starts a segment
  int64_t last_ts = -1;            // of the last usable update
  int64_t last_event_ts = -1;      // or -1 after a break
  int64_t outage_ts = kUndefined;  // of the first unusable book since the last usable one
  LevelsOf<Number> last_book = {};
  Queue waiting = {};
  // Where rounding locks books, the tick; else 0. The true quotes lie within it, so a tick outward flatters no taker.
  Number widen_locked_by = 0;
  bool keeps_repeats = false;  // for quotes with no sizes, where a repeat at a new time stands for a change of size
  bool keeps_all = false;      // for updates that were events before

  // `book` is null if the caller already knows it to be unusable. It may be widened.
  Outcome add_book(int64_t ts, LevelsOf<Number>* book, const typename Queue::Trades& trades) {
    if (ts < last_ts) return {kTimeBackwards};
    waiting.push(ts, trades);
    const Status fault = book ? check_book(*book) : kBadNumber;
    if (fault == kLocked && widen_locked_by) {
      widen(book->bid, -widen_locked_by), widen(book->ask, widen_locked_by);
    } else if (fault != kNew) {
      outage_ts = std::min(outage_ts, ts);
      return {fault};
    }
    expire_trades(ts);
    const bool continues = last_event_ts >= 0 && ts - last_ts <= gap_ns;
    const int64_t outage_start = std::exchange(outage_ts, kUndefined);
    const bool may_repeat = keeps_all || (keeps_repeats && ts > last_ts);
    last_ts = ts;
    if (continues && !may_repeat && waiting.empty() && std::memcmp(book, &last_book, sizeof last_book) == 0) {
      return {kUnchanged};
    }
    last_book = *book;
    return {start_event(ts), waiting.pop_all(), outage_start};
  }

  Status add_bar(int64_t ts, const BarOf<Number>& bar) {
    if (ts <= last_ts) return kTimeBackwards;
    if (bar.high < std::max(bar.open, bar.close) || bar.low > std::min(bar.open, bar.close)) return kInconsistentBar;
    last_ts = ts;
    return start_event(ts);
  }

  // Ends the segment, as at a halt, a roll or lost updates.
  void mark_break() {
    last_event_ts = -1;
    waiting.pop_all();
  }

  // Drops the waiting trades that lie more than a gap before `ts`.
  void expire_trades(int64_t ts) { waiting.expire(ts - gap_ns); }

 private:
  Status start_event(int64_t ts) {
    const int64_t previous_ts = std::exchange(last_event_ts, ts);
    return previous_ts < 0 || ts - previous_ts > gap_ns ? kFirst : kNew;
  }
};

}  // namespace leadline

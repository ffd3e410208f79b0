// Laying a stream of best quotes over a slower stream of depth, so that the book is always the freshest known.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <utility>

#include "levels.hpp"

namespace leadline {

// `sequence` is the order in which the exchange made the two streams' messages. They may arrive in another.
class BestQuotes {
 public:
  int64_t holes = 0;  // how often the depth's best prices moved on and on, with no quote to show it

  // Replaces `book` with the merged one.
  void add_depth(int64_t sequence, bool follows_break, Levels& book) {
    if (follows_break || sequence < depth_sequence_) newer_.clear();
    for (; !newer_.empty() && newer_.front().sequence <= sequence; newer_.pop_front()) unquoted_moves_ = 0;
    const std::array<int64_t, 2> best = {book.bid.price[0], book.ask.price[0]};
    if (std::exchange(depth_best_, best) != best && !follows_break && ++unquoted_moves_ == kHoleMoves) {
      ++holes, newer_.clear();
    }
    depth_sequence_ = sequence, book_ = book;
    for (const Quote& quote : newer_) apply(quote);
    book = book_;
  }

  // Likewise. Returns false if the quote is older than what is known.
  bool add_quote(int64_t sequence, Levels& book) {
    if (sequence < depth_sequence_) return false;
    // One quote may come late. If the next seems to as well, the fault lies in the number of the one before them.
    const auto is_late = [&] { return !newer_.empty() && sequence < newer_.back().sequence; };
    if (is_late() && !std::exchange(last_was_late_, true)) return false;
    while (is_late()) newer_.pop_back();
    if (newer_.size() == kMaxNewer) newer_.pop_front();
    newer_.push_back({sequence, book.bid.price[0], book.bid.size[0], book.ask.price[0], book.ask.size[0]});
    apply(newer_.back());
    book = book_, last_was_late_ = false;
    return true;
  }

 private:
  static constexpr size_t kMaxNewer = 1 << 12;
  static constexpr int64_t kHoleMoves = 3;  // a depth message may well overtake its quotes once or twice
  struct Quote {
    int64_t sequence, bid_price, bid_size, ask_price, ask_size;
  };

  void apply(const Quote& quote) {
    set_best(book_.bid, +1, quote.bid_price, quote.bid_size);
    set_best(book_.ask, -1, quote.ask_price, quote.ask_size);
  }

  // All that was better than the best quote is gone.
  static void set_best(Side& side, int sign, int64_t price, int64_t size) {
    Side merged = {{size ? price : 0}, {size}};
    for (int from = 0, to = 1; size && from < kLevels && to < kLevels && side.size[from]; ++from) {
      if (sign > 0 ? side.price[from] >= price : side.price[from] <= price) continue;
      merged.price[to] = side.price[from], merged.size[to++] = side.size[from];
    }
    side = merged;
  }

  Levels book_ = {};
  int64_t depth_sequence_ = kUndefined;  // no quote counts before the first depth
  std::deque<Quote> newer_;              // than the depth
  std::array<int64_t, 2> depth_best_ = {};
  int64_t unquoted_moves_ = -1;  // the first depth is no move
  bool last_was_late_ = false;
};

// A quote often arrives before the trade that it shows. Left there, the trade would count twice against a queue, and a
// cancel could still escape it. This finds the book that shows a trade: the nearest in time with a fall at its price.
class TradePlacer {
 public:
  TradePlacer(const int64_t* ts, const Levels* books, int64_t count) : ts_(ts), books_(books), count_(count) {}

  // Returns `event` itself if no earlier one is found. Trades must come in order. `side` is the aggressor's.
  int64_t showing_event(int64_t event, int64_t trade_ts, int side, int64_t price, int64_t size) {
    while (!explained_.empty() && ts_[explained_.begin()->first.first] < trade_ts - kReachNs) {
      explained_.erase(explained_.begin());
    }
    for (int64_t before = event - 1, after = event, steps = 0; side && steps < kMaxSteps; ++steps) {
      const int64_t back_ns = before > 0 ? trade_ts - ts_[before] : kUndefined;
      const int64_t ahead_ns = after > 0 && after < count_ ? ts_[after] - trade_ts : kUndefined;
      if (std::min(back_ns, ahead_ns) > kReachNs) break;
      const int64_t at = back_ns < ahead_ns ? before-- : after++;
      const int64_t was = displayed(books_[at - 1], side, price), is = displayed(books_[at], side, price);
      if (is >= was) continue;
      int64_t& explained = explained_[{at, price}];
      if (is && (was == kUndefined || was - is - explained < size)) continue;  // a level that went explains any size
      if (is) explained += size;
      return std::min(at, event);
    }
    return event;
  }

 private:
  static constexpr int64_t kReachNs = 50'000'000, kMaxSteps = 1000;

  // Returns the size that an aggressor finds at a price, or kUndefined beyond the last level.
  static int64_t displayed(const Levels& book, int aggressor, int64_t price) {
    const Side& side = aggressor > 0 ? book.ask : book.bid;
    for (int i = 0; i < kLevels && side.size[i]; ++i) {
      if (aggressor > 0 ? side.price[i] >= price : side.price[i] <= price)
        return side.price[i] == price ? side.size[i] : 0;
    }
    return kUndefined;
  }

  const int64_t* ts_;
  const Levels* books_;
  int64_t count_;
  std::map<std::pair<int64_t, int64_t>, int64_t> explained_;  // of the fall at an event and a price
};

}  // namespace leadline

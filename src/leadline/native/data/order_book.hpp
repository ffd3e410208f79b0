// A book that is kept from order-by-order records (L3), and which of its orders each trade filled.
#pragma once

#include <array>
#include <unordered_map>
#include <utility>
#include <vector>

#include "books.hpp"

namespace leadline {

// An order's part in a trade: the size, and since when it had its place in the queue.
using Match = std::array<int64_t, 2>;
constexpr int64_t kAheadOfAll = 0, kBehindAll = kUndefined;  // priority times: of an unknown order, and of hidden size

// It takes Databento's actions. Each level is a queue, first in and first out.
class OrderBook {
 public:
  static constexpr uint8_t kTopOfBook = 64, kSnapshot = 32;
  struct Record {
    int64_t ts;
    uint8_t action, side;
    int64_t price, size, order_id;
    uint8_t flags;
  };

  int64_t unknown_orders = 0;
  std::vector<Match> matches;  // each trade adds its own, and the caller takes them away

  // A snapshot may follow, whose orders keep the priority that they had.
  void clear() {
    if (!orders_.empty()) before_clear_ = std::exchange(orders_, {});
    depth_.clear();
  }

  // Trades (T), fills (F) and N change no size: the cancel or modify that follows a fill does.
  void apply(const Record& record) {
    const uint8_t action = record.action;
    if (action == 'R') return clear();
    if (action == 'T') return match(record);
    if (action == 'F') return note_fill(record);
    if (action != 'A' && action != 'M' && action != 'C') return;
    if (record.size < 0) throw std::invalid_argument("an order has a negative size");
    const bool has_side = record.side == 'B' || record.side == 'A';
    const bool rests = action != 'C' && has_side && record.price != kUndefined && record.size > 0;
    Order order{record.side == 'A', record.price, record.size, record.ts};
    if (record.flags & kTopOfBook) {
      if (has_side) replace_side(order, rests);
      return;
    }

    if (const auto resting = orders_.find(record.order_id); resting != orders_.end()) {
      Order& old = resting->second;
      // A modify keeps its place only if it just takes size away. An iceberg's next tranche goes to the back.
      const bool keeps_place = action == 'M' && rests && order.is_ask == old.is_ask && order.price == old.price &&
                               order.size <= old.size - old.filled;
      reduce(old, keeps_place ? old.size - order.size : action == 'C' ? std::min(record.size, old.size) : old.size);
      if (!old.size) orders_.erase(resting);
      if (keeps_place) return;
    } else if (action != 'A') {
      ++unknown_orders;  // it rested before the file began; a modify still tells us where it is now
      order.priority_ts = kAheadOfAll;
    }
    if (!rests) return;
    if (record.flags & kSnapshot) {
      const auto known = before_clear_.find(record.order_id);
      const bool is_same = known != before_clear_.end() && known->second.price == order.price;
      order.priority_ts = is_same ? known->second.priority_ts : kAheadOfAll;
    }
    enqueue(orders_[record.order_id] = order, action == 'M' && order.priority_ts == kAheadOfAll);
  }

  void finish_update(Levels& out) {
    depth_.write(out);
    // Where an older order still rests, as under pro rata, a later one's fill would not have been ours.
    for (const auto& [index, is_ask, price] : fills_) {
      const auto level = depth_.sides[is_ask].find(price);
      if (index >= matches.size() || level == depth_.sides[is_ask].end() || !level->second.front) continue;
      matches[index][1] = std::min(matches[index][1], level->second.front->priority_ts);
    }
    fills_.clear();
    ++update_, last_match_count_ = 0;
  }

  // Writes the number of orders at each of the best levels, as [kLevels, 2]: the bid's, and then the ask's.
  void write_order_counts(int64_t* out) const {
    auto bid = depth_.sides[0].rbegin();
    auto ask = depth_.sides[1].begin();
    for (int level = 0; level < kLevels; ++level) {
      *out++ = bid != depth_.sides[0].rend() ? (bid++)->second.orders : 0;
      *out++ = ask != depth_.sides[1].end() ? (ask++)->second.orders : 0;
    }
  }

 private:
  struct Order {
    bool is_ask;
    int64_t price, size, priority_ts;
    int64_t filled = 0;  // by fills that its size does not show yet
    Order *ahead = nullptr, *behind = nullptr;
  };

  struct Level {
    int64_t size, orders;
    Order *front, *back;
    int64_t traded, traded_in;  // by the trades of that update that its size does not show yet
  };

  struct Fill {
    size_t match;
    bool is_ask;
    int64_t price;
  };

  Level& grow(const Order& order) {
    Level& level = depth_.at(order.is_ask, order.price);
    if (__builtin_add_overflow(level.size, order.size, &level.size)) {
      throw std::overflow_error("the size at one price is too large");
    }
    return level;
  }

  void enqueue(Order& order, bool at_front) {
    Level& level = grow(order);
    ++level.orders;
    order.ahead = at_front ? nullptr : level.back, order.behind = at_front ? level.front : nullptr;
    (order.ahead ? order.ahead->behind : level.front) = &order;
    (order.behind ? order.behind->ahead : level.back) = &order;
  }

  void reduce(Order& order, int64_t size) {
    auto& side = depth_.sides[order.is_ask];
    const auto found = side.find(order.price);
    Level& level = found->second;
    level.traded = std::max<int64_t>(level.traded - size, 0), order.filled = 0;
    if ((order.size -= size) == 0) {
      --level.orders;
      (order.ahead ? order.ahead->behind : level.front) = order.behind;
      (order.behind ? order.behind->ahead : level.back) = order.ahead;
    }
    if ((level.size -= size) == 0) side.erase(found);
  }

  // Shares a trade among the orders at its price, from the front. What is left over traded with hidden size.
  void match(const Record& trade) {
    last_match_count_ = 0;
    if (is_top_of_book_ || trade.size <= 0) return;
    const size_t first = matches.size();
    int64_t left = trade.size;
    first_fill_ = fills_.size();
    for (const bool is_ask : {false, true}) {
      const auto found = depth_.sides[is_ask].find(trade.price);
      if (trade.side == (is_ask ? 'A' : 'B') || found == depth_.sides[is_ask].end()) continue;
      Level& level = found->second;
      if (level.traded_in != update_) level.traded = 0, level.traded_in = update_;
      int64_t skip = level.traded;
      for (const Order* order = level.front; order && left; order = order->behind) {
        const int64_t gone = std::min(skip, order->size), size = std::min(order->size - gone, left);
        if (size) add_match(size, order->priority_ts, is_ask, trade.price);
        skip -= gone, left -= size, level.traded += size;
      }
    }
    if (left) add_match(left, kBehindAll, depth_.sides[true].count(trade.price), trade.price);
    last_match_count_ = matches.size() - first, last_trade_ = trade, has_fills_ = false;
  }

  // Fills say which orders a trade met, and replace the guess: the exchange may have passed over some, to keep a
  // firm from trading with itself. A fill of an order that we never saw shows a longer queue than we know.
  void note_fill(const Record& fill) {
    const size_t first = matches.size() - std::min(last_match_count_, matches.size());
    const auto resting = orders_.find(fill.order_id);
    if (resting == orders_.end()) {
      for (size_t i = first; i < matches.size(); ++i) matches[i][1] = kAheadOfAll;
      return;
    }
    Order& order = resting->second;
    const int64_t shown = std::clamp<int64_t>(fill.size, 0, order.size - order.filled);
    order.filled += shown;
    if (first == matches.size() || last_trade_.side != (order.is_ask ? 'B' : 'A') || last_trade_.price != order.price)
      return;
    if (!std::exchange(has_fills_, true)) matches.resize(first), fills_.resize(first_fill_);
    add_match(shown, order.priority_ts, order.is_ask, order.price);
    if (fill.size > shown) add_match(fill.size - shown, kBehindAll, order.is_ask, order.price);
    last_match_count_ = matches.size() - first;
  }

  void add_match(int64_t size, int64_t priority_ts, bool is_ask, int64_t price) {
    fills_.push_back({matches.size(), is_ask, price});
    matches.push_back({size, priority_ts});
  }

  // A top-of-book feed sends the best quote, not orders.
  void replace_side(const Order& quote, bool present) {
    for (auto it = orders_.begin(); it != orders_.end();) {
      it = it->second.is_ask == quote.is_ask ? orders_.erase(it) : std::next(it);
    }
    depth_.sides[quote.is_ask].clear();
    if (present) grow(quote);
    is_top_of_book_ = true;
  }

  std::unordered_map<int64_t, Order> orders_, before_clear_;  // their nodes never move
  Depth<Level> depth_;
  int64_t update_ = 0;
  size_t last_match_count_ = 0, first_fill_ = 0;  // of the last trade
  std::vector<Fill> fills_;                       // of this update
  Record last_trade_ = {};
  bool is_top_of_book_ = false, has_fills_ = false;
};

// For LOBSTER, whose executions name their order, but whose files leave out all that happens beyond their depth.
class OrderTimes {
 public:
  void add(int64_t order_id, int64_t ts, int64_t size) { orders_[order_id] = {size, ts}; }

  // Returns the order's priority time.
  int64_t reduce(int64_t order_id, int64_t size) {
    const auto found = orders_.find(order_id);
    if (found == orders_.end()) return kAheadOfAll;
    const int64_t priority_ts = found->second[1];
    if ((found->second[0] -= size) <= 0) orders_.erase(found);
    return priority_ts;
  }

 private:
  std::unordered_map<int64_t, Match> orders_;
};

}  // namespace leadline

// Rebuilds price levels from order-by-order records, with Databento's actions.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <stdexcept>
#include <unordered_map>

#include "levels.hpp"

namespace leadline {

class OrderBook {
 public:
  static constexpr uint8_t kTopOfBook = 64;

  void clear() {
    orders_.clear();
    for (auto& side : depth_) side.clear();
  }

  // Trades (T), fills (F) and N change nothing: the cancel or modify that follows a fill does.
  void apply(uint8_t action, uint8_t side, int64_t price, int64_t size, int64_t order_id, uint8_t flags) {
    if (action == 'R') return clear();
    if (action != 'A' && action != 'M' && action != 'C') return;
    if (size < 0) throw std::invalid_argument("an order has a negative size");
    const bool sided = side == 'B' || side == 'A';
    const Order order{side == 'A', price, size};
    if (flags & kTopOfBook) {
      if (sided) replace_side(order, action != 'C');
      return;
    }

    const auto known = orders_.find(order_id);
    if (known != orders_.end()) {
      Order& old = known->second;
      const int64_t removed = action == 'C' ? std::min(size, old.size) : old.size;
      change_level(old, -removed);
      if ((old.size -= removed) == 0) orders_.erase(known);
    } else if (action != 'A') {
      ++unknown_orders_;  // it rested before the file began; a modify still tells us where it is now
    }
    if (action != 'C' && sided && price != kUndefined && size > 0) {
      orders_[order_id] = order;
      change_level(order, size);
    }
  }

  void write(Levels& out) const {
    out = {};
    write_side(depth_[0].rbegin(), depth_[0].rend(), out.bid);
    write_side(depth_[1].begin(), depth_[1].end(), out.ask);
  }

  int64_t unknown_orders() const { return unknown_orders_; }

 private:
  struct Order {
    bool is_ask;
    int64_t price;
    int64_t size;
  };

  void change_level(const Order& order, int64_t change) {
    auto& side = depth_[order.is_ask];
    const auto level = side.try_emplace(order.price, 0).first;
    if (__builtin_add_overflow(level->second, change, &level->second)) {
      throw std::overflow_error("the size at one price is too large to hold");
    }
    if (level->second <= 0) side.erase(level);
  }

  // A top-of-book feed sends the best quote, not orders.
  void replace_side(const Order& quote, bool present) {
    for (auto it = orders_.begin(); it != orders_.end();) {
      it = it->second.is_ask == quote.is_ask ? orders_.erase(it) : std::next(it);
    }
    depth_[quote.is_ask].clear();
    if (present && quote.price != kUndefined) change_level(quote, quote.size);
  }

  template <typename Iterator>
  static void write_side(Iterator level, Iterator end, Side& out) {
    for (int i = 0; i < kLevels && level != end; ++i, ++level) {
      out.price[i] = level->first;
      out.size[i] = level->second;
    }
  }

  std::unordered_map<int64_t, Order> orders_;
  std::map<int64_t, int64_t> depth_[2];  // price to size: bids, then asks
  int64_t unknown_orders_ = 0;
};

}  // namespace leadline

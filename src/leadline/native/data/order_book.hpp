// Rebuilds price levels from order-by-order records, with Databento's actions.
#pragma once

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <unordered_map>

#include "depth.hpp"

namespace leadline {

class OrderBook {
 public:
  static constexpr uint8_t kTopOfBook = 64;

  void clear() {
    orders_.clear();
    depth_.clear();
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

  void write(Levels& out) const { depth_.write(out); }

  int64_t unknown_orders() const { return unknown_orders_; }

 private:
  struct Order {
    bool is_ask;
    int64_t price;
    int64_t size;
  };

  void change_level(const Order& order, int64_t change) {
    int64_t& size = depth_.at(order.is_ask, order.price).size;
    if (__builtin_add_overflow(size, change, &size)) throw std::overflow_error("the size at one price is too large");
    if (size <= 0) depth_.sides[order.is_ask].erase(order.price);
  }

  // A top-of-book feed sends the best quote, not orders.
  void replace_side(const Order& quote, bool present) {
    for (auto it = orders_.begin(); it != orders_.end();) {
      it = it->second.is_ask == quote.is_ask ? orders_.erase(it) : std::next(it);
    }
    depth_.sides[quote.is_ask].clear();
    if (present && quote.price != kUndefined) change_level(quote, quote.size);
  }

  std::unordered_map<int64_t, Order> orders_;
  Depth depth_;
  int64_t unknown_orders_ = 0;
};

}  // namespace leadline

// The size at every price of both sides, and a book that is kept from changes to those sizes.
#pragma once

#include <map>
#include <stdexcept>

#include "levels.hpp"

namespace leadline {

constexpr size_t kMostLevels = 2'000'000;  // a side; the deepest real books hold some tens of thousands

struct Depth {
  struct Level {
    int64_t size;
    int64_t update;  // when it last changed
  };
  std::map<int64_t, Level> sides[2];  // by price: bids, then asks

  Level& at(bool is_ask, int64_t price) {
    if (sides[is_ask].size() > kMostLevels) throw std::length_error("a side of the book has over 2,000,000 levels");
    return sides[is_ask][price];
  }

  void clear() {
    for (auto& side : sides) side.clear();
  }

  void write(Levels& out) const {
    out = {};
    write_side(sides[0].rbegin(), sides[0].rend(), out.bid);
    write_side(sides[1].begin(), sides[1].end(), out.ask);
  }

 private:
  template <typename Iterator>
  static void write_side(Iterator level, Iterator end, Side& out) {
    for (int i = 0; i < kLevels && level != end; ++i, ++level) {
      out.price[i] = level->first;
      out.size[i] = level->second.size;
    }
  }
};

class LevelBook {
 public:
  void clear() { depth_.clear(); }

  // Sizes are absolute, and 0 removes the level.
  void set(bool is_ask, int64_t price, int64_t size) {
    if (size > 0) {
      depth_.at(is_ask, price) = {size, update_};
    } else {
      depth_.sides[is_ask].erase(price);
    }
  }

  // A missed delete leaves a stale level that crosses the book. The side that changed later evicts it.
  void finish_update(Levels& out) {
    auto &bids = depth_.sides[0], &asks = depth_.sides[1];
    while (!bids.empty() && !asks.empty()) {
      const auto bid = std::prev(bids.end()), ask = asks.begin();
      if (bid->first < ask->first || bid->second.update == ask->second.update) break;
      bid->second.update < ask->second.update ? bids.erase(bid) : asks.erase(ask);
      ++evicted_;
    }
    ++update_;
    depth_.write(out);
  }

  int64_t evicted() const { return evicted_; }

 private:
  Depth depth_;
  int64_t update_ = 0, evicted_ = 0;
};

}  // namespace leadline

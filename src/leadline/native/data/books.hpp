// From a vendor's records to the ten visible levels: by price level, or from packed snapshots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>

#include "levels.hpp"

namespace leadline {

constexpr size_t kMaxLevels = 2'000'000;  // a side; the deepest real books hold some tens of thousands

// The size at every price of both sides.
template <typename Level>
struct Depth {
  std::map<int64_t, Level> sides[2];  // by price: bids, then asks

  Level& at(bool is_ask, int64_t price) {
    if (sides[is_ask].size() > kMaxLevels) throw std::length_error("a side of the book has over 2,000,000 levels");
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

// A book that is kept from changes to the sizes of its levels (L2).
class LevelBook {
 public:
  // Commands, which `set` takes in place of a size.
  static constexpr int64_t kClearThrough = -1;  // removes a side's levels from its best one to `price`, inclusive
  static constexpr int64_t kLimitDepth = -2;  // until the next clear, each update leaves at most `price` levels a side
  int64_t evicted = 0;

  void clear() {
    depth_.clear();
    max_depth_ = SIZE_MAX;
  }

  // Sizes are absolute, and 0 removes the level.
  void set(bool is_ask, int64_t price, int64_t size) {
    auto& side = depth_.sides[is_ask];
    if (size > 0) {
      depth_.at(is_ask, price) = {size, update_};
    } else if (size == kClearThrough) {
      is_ask ? side.erase(side.begin(), side.upper_bound(price)) : side.erase(side.lower_bound(price), side.end());
    } else if (size == kLimitDepth) {
      max_depth_ = price;
    } else {
      side.erase(price);
    }
  }

  // A missed delete leaves a stale level that crosses the book. The side that changed later evicts it.
  void finish_update(Levels& out) {
    auto &bids = depth_.sides[0], &asks = depth_.sides[1];
    while (!bids.empty() && !asks.empty()) {
      const auto bid = std::prev(bids.end()), ask = asks.begin();
      if (bid->first < ask->first || bid->second.update == ask->second.update) break;
      bid->second.update < ask->second.update ? bids.erase(bid) : asks.erase(ask);
      ++evicted;
    }
    while (bids.size() > max_depth_) bids.erase(bids.begin());
    while (asks.size() > max_depth_) asks.erase(std::prev(asks.end()));
    ++update_;
    depth_.write(out);
  }

 private:
  struct Level {
    int64_t size;
    int64_t update;  // when it last changed
  };

  Depth<Level> depth_;
  int64_t update_ = 0;
  size_t max_depth_ = SIZE_MAX;
};

// Unpacks Databento's levels: two int64 prices, two uint32 sizes and eight more bytes each, at any alignment.
inline void unpack_levels(const uint8_t* packed, int depth, int64_t size_unit, Levels& out) {
  if (depth < kLevels) out = {};
  for (int i = 0; i < depth; ++i, packed += 32) {
    for (const int is_ask : {0, 1}) {
      int64_t price;
      uint32_t size;
      std::memcpy(&price, packed + is_ask * sizeof price, sizeof price);
      std::memcpy(&size, packed + 2 * sizeof price + is_ask * sizeof size, sizeof size);
      const bool is_present = price != kUndefined && size != 0;
      Side& side = is_ask ? out.ask : out.bid;
      side.price[i] = is_present ? price : 0;
      side.size[i] = is_present ? size * size_unit : 0;
    }
  }
}

}  // namespace leadline

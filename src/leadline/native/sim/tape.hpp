// The market, as the rules read it.
#pragma once

#include "state.hpp"

namespace leadline::sim {

constexpr int64_t kOutOfSight = -1;

template <typename Number>
struct Book {
  static constexpr bool kIsBar = false;
  static constexpr int kWidth = 4 * kDepth;
  const Number* row;

  // Where orders of this side rest.
  int64_t price(int64_t side, int level) const { return row[(1 - int(side)) * kDepth + level]; }
  int64_t size(int64_t side, int level) const { return row[(2 - int(side)) * kDepth + level]; }
  int64_t mid() const { return price(+1, 0) + price(-1, 0); }
  int64_t touch(int64_t side, const Terms&) const { return price(side, 0); }
  int64_t cost_to_cross(const Terms&) const { return price(-1, 0) - price(+1, 0); }  // in half ticks

  int64_t shown_at(int64_t side, int64_t wanted) const {
    const Number* level = row + (1 - int(side)) * kDepth;
    for (int left = kDepth; left; --left, ++level) {
      const Number price = level[0], size = level[kDepth];  // both at once: a GPU would wait for each in turn
      if (!size) break;
      if (price == wanted) return size;
      if ((price < wanted) == (int(side) > 0)) return 0;
    }
    return kOutOfSight;
  }
};

// Its prices come in half ticks.
template <typename Number>
struct Bar {
  static constexpr bool kIsBar = true;
  static constexpr int kWidth = 5;
  const Number* row;

  int64_t open() const { return 2 * int64_t(row[0]); }
  int64_t worst(int64_t side) const { return 2 * int64_t(row[side > 0 ? 2 : 1]); }  // for a holder of this side
  int64_t mid() const { return 2 * int64_t(row[3]); }
  int64_t volume() const { return row[4]; }
  int64_t touch(int64_t side, const Terms& terms) const { return row[3] - side * ((terms.half_spread + 1) / 2); }
  int64_t cost_to_cross(const Terms& terms) const { return terms.half_spread + terms.slippage; }
};

struct Trades {
  const int64_t *price_nanos, *size;
  const int8_t* side;
  int64_t begin, end, tick_nanos;
};

// A stretch of one segment, for many accounts. If `first` is 1, row 0 is the event that they saw last.
struct Job {
  const int64_t* ts;
  const void* values;
  const int64_t *trade_event, *trade_price_nanos, *trade_size;
  const int8_t* trade_side;
  const float* moves;                  // [rows, columns]: expected moves, in ticks
  const int64_t *targets, *outage_ts;  // each is null, or has a value a row
  const FileOrder* file;

  const Terms* terms;
  Account* accounts;  // [count, 1 + members]
  Order* orders;      // [count, 1 + members, slots]
  Used* used;         // [count, 1 + members, kUsedSlots]
  JournalRow* journal;
  int64_t* journal_counts;

  int64_t first, rows, trades, columns, file_orders, count, members, slots, journal_capacity, keeps_orders;
  int64_t offset;  // the market's number for row 0
  int64_t tick_nanos;
  int64_t next_segment_ts;  // or -1 if the segment goes on
};

}  // namespace leadline::sim

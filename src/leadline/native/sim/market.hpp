// Views of a book, a bar and an event's prints, and the batch of events and accounts that one call simulates.
#pragma once

#include "state.hpp"

namespace leadline::sim {

constexpr int64_t kBeyondDepth = -1;

template <typename Number>
struct Book {
  static constexpr bool kIsBar = false;
  static constexpr int kWidth = 4 * kDepth;
  const Number* row;

  // The levels on which orders of this side rest.
  int64_t price(int64_t side, int level) const { return row[(1 - int(side)) * kDepth + level]; }
  int64_t size(int64_t side, int level) const { return row[(2 - int(side)) * kDepth + level]; }
  int64_t mid() const { return price(+1, 0) + price(-1, 0); }  // in half ticks
  int64_t touch(int64_t side, const AccountParams&) const { return price(side, 0); }
  int64_t cost_to_cross(const AccountParams&) const { return price(-1, 0) - price(+1, 0); }  // in half ticks

  int64_t displayed_at(int64_t side, int64_t wanted) const {
    const Number* level = row + (1 - int(side)) * kDepth;
    for (int left = kDepth; left; --left, ++level) {
      const Number price = level[0], size = level[kDepth];  // both at once: a GPU would wait for each in turn
      if (!size) break;
      if (price == wanted) return size;
      if ((price < wanted) == (int(side) > 0)) return 0;
    }
    return kBeyondDepth;
  }

  // The same, but quicker for a deep level: in most books it lies as many levels from the touch as ticks.
  int64_t displayed_far_from_touch(int64_t side, int64_t wanted) const {
    const int level = int(min<int64_t>(max<int64_t>(side * (price(side, 0) - wanted), 0), kDepth - 1));
    const int64_t found = price(side, level), found_size = size(side, level);
    if (found_size && found == wanted) return found_size;
    if (found_size && level == kDepth - 1 && side * (found - wanted) > 0) return kBeyondDepth;
    return displayed_at(side, wanted);
  }

  bool reaches(const Order& order) const { return displayed_far_from_touch(order.side, order.price) != kBeyondDepth; }

  int changes_from(const Book& last) const {
    int changes = kEveryEvent;
    for (int side = -1; side <= 1; side += 2) {
      for (int level = 0; level < kDepth; ++level) {
        const int64_t now = size(side, level), before = last.size(side, level);
        if (price(side, level) != last.price(side, level) || !now != !before) return kAnyChange;
        if (now != before) changes |= size_bit(price(side, level));
      }
    }
    return changes;
  }
};

// A bar's prices are returned in half ticks.
template <typename Number>
struct Bar {
  static constexpr bool kIsBar = true;
  static constexpr int kWidth = 5;
  const Number* row;

  int64_t open() const { return 2 * int64_t(row[0]); }
  // The low for a long, and the high for a short.
  int64_t high() const { return 2 * int64_t(row[1]); }
  int64_t low() const { return 2 * int64_t(row[2]); }
  int64_t worst(int64_t side) const { return 2 * int64_t(row[side > 0 ? 2 : 1]); }
  int64_t mid() const { return 2 * int64_t(row[3]); }
  int64_t volume() const { return row[4]; }  // negative if the data has none
  int64_t touch(int64_t side, const AccountParams& params) const {
    return row[3] - side * ((params.half_spread + 1) / 2);
  }
  int64_t cost_to_cross(const AccountParams& params) const { return params.half_spread + params.slippage; }
  bool reaches(const Order& order) const { return order.side * (2 * order.price - worst(order.side)) > 0; }
};

// What happened `lead_ns` before an event: a trade, or else a payment of funding at a mark price, which has no size.
struct Print {
  int64_t event, lead_ns, side, price_nanos, size;
  int64_t match_start, match_stop;  // the resting orders that it filled, where the feed shows them
  double funding_rate;
};

// A resting order's part in a trade, and when that order took its place in the queue.
struct MatchedOrder {
  int64_t size, priority_ts;
};

// One event's prints.
struct Prints {
  const Print *begin, *end;
  const MatchedOrder* matched;
  int64_t tick_nanos;
};

// A chunk of one segment, for many accounts. If `overlap` is 1, row 0 is the event that they saw last.
struct SimBatch {
  const int64_t* ts;
  const void* values;
  const Print* prints;
  const MatchedOrder* matched;
  const float* moves;                  // [rows, columns]: expected moves, in ticks
  const int64_t *targets, *outage_ts;  // [rows], or null
  const int32_t* changes;              // [rows]: each book's from the one before. With null, any may have happened.
  const TableOrder* order_table;

  const AccountParams* params;
  Account* accounts;            // [count, 1 + members]
  Order* orders;                // [count, 1 + members, slots + 2 * parked_slots]
  ConsumedLiquidity* consumed;  // [count, 1 + members, kConsumedSlots]
  JournalRow* journal;
  int64_t* journal_counts;
  Performance* performance;  // [count]. A CPU and the agents' environment may have none.

  // For a user's strategy, and otherwise null. On a CPU, plain Python stands in for it from the event `python_from` on.
  const UserLayout* layout;
  const double* user_rows;     // [rows, inputs]. A GPU's threads share whole rows: [rows, row_width].
  const int64_t* user_params;  // [count, param_words]
  UserAccount* user_accounts;
  OrderSlot* user_slots;  // [count, slots]
  int64_t* user_states;   // [count, state_words]
  int64_t compiled_address, python_address, python_from;
  const volatile int64_t* interrupted;

  int64_t overlap, rows, print_count, columns, table_rows, count, members, slots, parked_slots;
  int64_t journal_capacity, records_orders;
  int64_t first_event;  // the index of row 0 in the market
  int64_t tick_nanos;
  int64_t sample_ns;        // as in `Market`
  int64_t next_segment_ts;  // or -1 if the segment goes on
  int64_t end_is_foreseen;  // if the segment ends here
};

}  // namespace leadline::sim

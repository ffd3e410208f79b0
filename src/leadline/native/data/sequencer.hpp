// Follows a feed's update ids, and says which of its messages to apply to the book, and when.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

namespace leadline {

// vendors/diffs.py gives these as the columns of an array.
struct MessageHeader {
  int64_t start, stop;  // the range of its rows
  int64_t ts, traded, snapshot;
  int64_t restarts;  // a snapshot that counts whatever its id
  int64_t roll, first_id, last_id;
  int64_t previous_id;  // -1 where the ids count one by one instead, as on spot markets
};

class Sequencer {
 public:
  std::deque<MessageHeader> buffered;
  std::vector<std::array<int64_t, 5>> applied;  // start, stop, ts, whether it wipes the book, and whether it breaks it
  int64_t trade_without_book = 0, stale_message = 0, awaiting_snapshot = 0, sequence_gaps = 0;

  void process(const MessageHeader& message) {
    if (message.roll) last_id_.reset();
    if (message.traded && !last_id_) {
      ++trade_without_book;
    } else if (message.traded) {
      apply(message);
    } else if (message.snapshot) {
      on_snapshot(message);
    } else {
      on_diff(message);
    }
  }

 private:
  static constexpr size_t kMaxBuffered = 20'000;  // messages; a snapshot takes a second or so to arrive

  void apply(const MessageHeader& message) { applied.push_back({message.start, message.stop, message.ts, 0, 0}); }

  void on_snapshot(const MessageHeader& message) {
    if (last_id_ && message.last_id <= *last_id_ && !message.restarts) {
      ++stale_message;
      return;
    }
    applied.push_back({message.start, message.stop, message.ts, 1, !last_id_});
    last_id_ = message.last_id, after_snapshot_ = true;
    if (message.restarts) awaiting_snapshot += int64_t(buffered.size()), buffered.clear();
    if (buffered.empty()) return;
    for (MessageHeader diff : std::exchange(buffered, {})) diff.ts = message.ts, on_diff(diff);
  }

  void on_diff(const MessageHeader& message) {
    if (last_id_) {
      const int64_t last = *last_id_;
      const bool is_chained = message.previous_id >= 0;
      // On Binance's futures, the diff that ends at the snapshot's id is the one that must come first.
      const bool is_old = message.last_id < last || (message.last_id == last && !(is_chained && after_snapshot_));
      if (is_old && message.previous_id != last) {  // OKX may repeat or reset its id, and keeps the chain
        ++stale_message;
        return;
      }
      const bool is_linked = message.previous_id <= last || (after_snapshot_ && message.first_id <= last);
      if (is_chained ? is_linked : message.first_id - 1 <= last) {
        last_id_ = message.last_id, after_snapshot_ = false;
        return apply(message);
      }
      ++sequence_gaps, last_id_.reset();
    }
    buffered.push_back(message);
    if (buffered.size() > kMaxBuffered) buffered.pop_front(), ++awaiting_snapshot;
  }

  std::optional<int64_t> last_id_;  // empty while there is no book
  bool after_snapshot_ = false;
};

}  // namespace leadline

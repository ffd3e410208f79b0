// A made-up market with queues, trades and an edge of known strength. docs/data.md describes it.
#pragma once

#include <algorithm>
#include <cmath>

#include "levels.hpp"

namespace leadline {

// The trades of one event, which share their price and their aggressor: +1 a buyer, -1 a seller.
struct Prints {
  int64_t count, side, price, total_volume;
};

class SyntheticMarket {
 public:
  SyntheticMarket(uint64_t seed, double edge) : state_(seed), edge_(edge) {
    for (int i = 0; i < kLevels; ++i) {
      book_.bid.price[i] = 20000 - i;
      book_.ask.price[i] = 20001 + i;
      book_.bid.size[i] = new_queue();
      book_.ask.size[i] = new_queue();
    }
  }

  // Advances by one event, and returns the nanoseconds that it took.
  int64_t step(Levels& book, Prints& traded) {
    traded = {};
    pressure_ -= pressure_ / kMemoryEvents;

    const double kind = uniform();
    if (kind < kMoveShare) {
      // The only place where the mid changes. With no edge this is a fair coin, whatever the queues hold.
      const double drift = std::tanh(pressure_ / 2);
      const int sign = bernoulli(0.5 + 0.5 * edge_ * drift) ? +1 : -1;
      move_mid(sign, traded);
      if (bernoulli(kJumpShare)) move_mid(sign, traded);  // a whole tick, which runs over the orders at the touch
    } else if (kind < kMoveShare + kTradeShare) {
      trade(bernoulli(0.5) ? +1 : -1, traded);
    } else {
      Side& side = bernoulli(0.5) ? book_.bid : book_.ask;
      const double depth = uniform();
      add_or_cancel(side.size[int(depth * depth * kLevels)]);
    }
    book = book_;
    return 1000 + int64_t(-kMeanWaitNs * std::log(1 - uniform()));
  }

 private:
  static constexpr double kMoveShare = 0.04, kTradeShare = 0.24;
  static constexpr double kMemoryEvents = 100, kMeanWaitNs = 2e7;
  // A resting order gains only from a trade that leaves the price alone, and loses to a jump. Queues are so deep that
  // such trades seldom reach it, and a tenth of the moves are jumps, which takes back all that they give.
  static constexpr int64_t kMeanQueue = 500;
  static constexpr double kJumpShare = 0.1;

  // SplitMix64: the standard library's distributions differ between platforms.
  double uniform() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return ((z ^ (z >> 31)) >> 11) * 0x1p-53;
  }
  bool bernoulli(double p) { return uniform() < p; }
  int64_t uniform_int(int64_t low, int64_t high) { return low + int64_t(uniform() * (high - low + 1)); }
  int64_t new_queue() { return uniform_int(kMeanQueue * 9 / 10, kMeanQueue * 11 / 10); }

  void add_or_cancel(int64_t& queue) {
    const int64_t size = uniform_int(1, 8);
    queue += size < queue && bernoulli(double(queue) / (queue + kMeanQueue)) ? -size : size;
  }

  // Makes a trade that leaves the price alone. One that prints in three fills is informed, and the price tends to
  // follow it. A single print is noise, and the price tends to revert.
  void trade(int sign, Prints& traded) {
    Side& resting = sign > 0 ? book_.ask : book_.bid;
    const int64_t volume = uniform_int(3, 9);
    if (volume >= resting.size[0]) return add_or_cancel(resting.size[0]);
    resting.size[0] -= volume;
    const bool informed = bernoulli(0.5);
    traded = {informed ? 3 : 1, sign, resting.price[0], volume};
    pressure_ += sign * (informed ? 1.0 : -0.6);
  }

  // Moves the mid by half a tick: the far queue goes if the spread is one tick, else a new queue steps inside.
  void move_mid(int sign, Prints& traded) {
    Side& near = sign > 0 ? book_.bid : book_.ask;
    Side& far = sign > 0 ? book_.ask : book_.bid;
    if (book_.ask.price[0] - book_.bid.price[0] == 1) {
      // Most of it is cancelled. Prints of whole queues would drown the trades that carry the edge.
      if (bernoulli(0.3)) traded = {1, sign, far.price[0], std::min(far.size[0], uniform_int(3, 9))};
      std::rotate(far.size, far.size + 1, far.size + kLevels);
      far.size[kLevels - 1] = new_queue();
      for (int64_t& price : far.price) price += sign;
    } else {
      std::rotate(near.size, near.size + kLevels - 1, near.size + kLevels);
      near.size[0] = new_queue();
      for (int64_t& price : near.price) price += sign;
    }
  }

  uint64_t state_;
  double edge_;
  Levels book_;
  double pressure_ = 0;  // a running sum of past trades, which no feature holds
};

}  // namespace leadline

// A made-up market with queues, trades and an edge of known strength. docs/data.md describes it.
#pragma once

#include <algorithm>
#include <cmath>

#include "levels.hpp"

namespace leadline {

// The trades of one event, all on one side and at one price.
struct Prints {
  int64_t prints;
  int64_t side;  // +1 a buyer took, -1 a seller
  int64_t price;
  int64_t volume;  // of all the prints together
};

class SyntheticMarket {
 public:
  SyntheticMarket(uint64_t seed, double edge) : state_(seed), edge_(edge) {
    for (int i = 0; i < kLevels; ++i) {
      book_.bid.price[i] = 20000 - i;
      book_.ask.price[i] = 20001 + i;
      book_.bid.size[i] = fresh_queue();
      book_.ask.size[i] = fresh_queue();
    }
  }

  // Advances by one event, and returns the nanoseconds that it took.
  int64_t step(Levels& book, Prints& traded) {
    traded = {};
    pressure_ -= pressure_ / kMemoryEvents;

    const double kind = uniform();
    if (kind < kMoveShare) {
      // The only place where the mid changes. With no edge this is a fair coin, whatever the queues hold.
      const double lean = std::tanh(pressure_ / 2);
      move_mid(chance(0.5 + 0.5 * edge_ * lean) ? +1 : -1, traded);
    } else if (kind < kMoveShare + kTradeShare) {
      trade(chance(0.5) ? +1 : -1, traded);
    } else {
      Side& side = chance(0.5) ? book_.bid : book_.ask;
      const double depth = uniform();
      add_or_cancel(side.size[int(depth * depth * kLevels)]);
    }
    book = book_;
    return 1000 + int64_t(-kMeanWaitNs * std::log(1 - uniform()));
  }

 private:
  static constexpr double kMoveShare = 0.04, kTradeShare = 0.3;
  static constexpr double kMemoryEvents = 100, kMeanWaitNs = 2e7;
  static constexpr int64_t kMeanQueue = 40;

  // SplitMix64: the standard library's distributions differ between platforms.
  double uniform() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return ((z ^ (z >> 31)) >> 11) * 0x1p-53;
  }
  bool chance(double p) { return uniform() < p; }
  int64_t between(int64_t low, int64_t high) { return low + int64_t(uniform() * (high - low + 1)); }
  int64_t fresh_queue() { return between(kMeanQueue / 2, kMeanQueue * 3 / 2); }

  void add_or_cancel(int64_t& queue) {
    const int64_t size = between(1, 8);
    queue += size < queue && chance(double(queue) / (queue + kMeanQueue)) ? -size : size;
  }

  // A trade that leaves the price alone. One that prints in pieces is informed: the price will follow
  // it. One that prints whole is noise, and the price will lean against it.
  void trade(int sign, Prints& traded) {
    Side& resting = sign > 0 ? book_.ask : book_.bid;
    const int64_t volume = between(3, 9);
    if (volume >= resting.size[0]) return add_or_cancel(resting.size[0]);
    resting.size[0] -= volume;
    const bool informed = chance(0.5);
    traded = {informed ? 3 : 1, sign, resting.price[0], volume};
    pressure_ += sign * (informed ? 1.0 : -0.6);
  }

  // Half a tick: the far queue goes if the spread is one tick, else a new queue steps inside.
  void move_mid(int sign, Prints& traded) {
    Side& near = sign > 0 ? book_.bid : book_.ask;
    Side& far = sign > 0 ? book_.ask : book_.bid;
    if (book_.ask.price[0] - book_.bid.price[0] == 1) {
      if (chance(0.3)) traded = {1, sign, far.price[0], far.size[0]};
      std::rotate(far.size, far.size + 1, far.size + kLevels);
      far.size[kLevels - 1] = fresh_queue();
      for (int64_t& price : far.price) price += sign;
    } else {
      std::rotate(near.size, near.size + kLevels - 1, near.size + kLevels);
      near.size[0] = fresh_queue();
      for (int64_t& price : near.price) price += sign;
    }
  }

  uint64_t state_;
  double edge_;
  Levels book_;
  double pressure_ = 0;  // a running sum of past trades, which no feature holds
};

}  // namespace leadline

// A paper account's updates: checked, and converted from the instrument's units to ticks and lots.
#pragma once

#include <cmath>
#include <cstdio>

#include "arguments.hpp"
#include "data/events.hpp"

namespace leadline {

// Each method raises a LeadlineError for a bad argument.
struct UpdateReader {
  static constexpr double kMaxLots = 1e15;
  int64_t tick_nanos, lot_nanos, max_ticks, latest_ns;

  int64_t time(nb::handle ts) const {
    const int64_t value = read_time(ts);
    if (value < 0 || value > latest_ns) reject("ts", "a whole number of nanoseconds since 1970", ts);
    return value;
  }

  // Returns false if a number is not finite, or a size is negative.
  bool book(nb::handle bid_px, nb::handle bid_sz, nb::handle ask_px, nb::handle ask_sz, Levels& out) const {
    LevelsOf<double> raw = {};
    if ((read_levels("bid_px", bid_px, raw.bid.price) != read_levels("bid_sz", bid_sz, raw.bid.size)) |
        (read_levels("ask_px", ask_px, raw.ask.price) != read_levels("ask_sz", ask_sz, raw.ask.size))) {
      raise_error("A side's prices and sizes differ in their number of levels.");
    }
    for (SideOf<double>* side : {&raw.bid, &raw.ask}) {
      for (int i = 0; i < kLevels; ++i) {
        double &price = side->price[i], &size = side->size[i];
        if (size == 0 || (std::isnan(size) && std::isnan(price))) price = size = 0;
        if (!std::isfinite(price) || !std::isfinite(size) || size < 0) return false;
      }
    }
    for (int i = 0; i < kLevels; ++i)
      out.bid.price[i] = ticks(raw.bid.price[i]), out.ask.price[i] = ticks(raw.ask.price[i]);
    for (int i = 0; i < kLevels; ++i) out.bid.size[i] = lots(raw.bid.size[i]), out.ask.size[i] = lots(raw.ask.size[i]);
    return true;
  }

  bool bar(const BarOf<double>& raw, BarOf<int64_t>& out) const {
    if (!std::isfinite(raw.open + raw.high + raw.low + raw.close + raw.volume) || raw.volume < 0) return false;
    out = {ticks(raw.open), ticks(raw.high), ticks(raw.low), ticks(raw.close), lots(raw.volume)};
    return true;
  }

  void trades(nb::handle given, int64_t now, TradeQueue::Trades& out) const {
    out.clear();
    if (given.is_none()) return;
    const nb::object list = nb::steal(PySequence_Fast(given.ptr(), ""));
    if (!list) refuse_trades();
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list.ptr()); ++i) {
      const nb::object trade = nb::steal(PySequence_Fast(PySequence_Fast_GET_ITEM(list.ptr(), i), ""));
      const Py_ssize_t length = trade ? PySequence_Fast_GET_SIZE(trade.ptr()) : 0;
      if (length != 3 && length != 4) refuse_trades();
      PyObject** items = PySequence_Fast_ITEMS(trade.ptr());
      const double price = number(items[0]), size = number(items[1]);
      const int64_t ts = length == 4 ? PyLong_AsLongLong(items[3]) : now;
      if (PyErr_Occurred()) refuse_trades();
      const int64_t side = aggressor(items[2]);
      if (!(std::abs(price) * 1e9 < 0x1p62 && size > 0 && ts >= 0)) {
        raise_error(std::string("`trades` holds a price, a size or a time that cannot be real: ") +
                    nb::repr(trade).c_str() + ".");
      }
      out.push_back({std::min(ts, now), nanos(price), lots(size), side, 0, 0});
    }
  }

 private:
  // Whether a trip through float32 can have made `exact` of `whole`.
  static bool is_near(double exact, double whole) { return std::abs(exact - whole) <= std::abs(exact) * 0x1p-23; }

  static std::string text(const char* format, double value) {
    char buffer[40];
    std::snprintf(buffer, sizeof buffer, format, value);
    return buffer;
  }

  static int64_t count(double value, int64_t unit_nanos, double most, const char* what, const char* setting) {
    const double exact = value * (1e9 / double(unit_nanos)), whole = std::rint(exact);
    if (!(std::abs(exact) <= most)) {
      raise_error(std::string("The ") + what + text(" %g", value) + " would overflow the integer accounts.");
    } else if (!is_near(exact, whole)) {
      raise_error(std::string("The ") + what + text(" %.12g", value) +
                  text(" is no multiple of %.12g", double(unit_nanos) / 1e9) + ". Give the right " + setting + "=.");
    }
    return int64_t(whole);
  }

  int64_t ticks(double price) const { return count(price, tick_nanos, double(max_ticks), "price", "tick_size"); }
  int64_t lots(double size) const { return count(size, lot_nanos, kMaxLots, "size", "lot_size"); }

  // A trade may print between ticks, but one within float noise of a tick is on it.
  int64_t nanos(double price) const {
    const double exact = price * 1e9 / double(tick_nanos), whole = std::rint(exact);
    return is_near(exact, whole) ? int64_t(whole) * tick_nanos : int64_t(std::rint(price * 1e9));
  }

  static double number(PyObject* value) {
    const nb::object real = nb::steal(PyNumber_Float(value));
    if (!real) refuse_trades();
    return PyFloat_AS_DOUBLE(real.ptr());
  }

  static int64_t aggressor(PyObject* side) {
    if (side == Py_None) return 0;
    if (PyUnicode_Check(side)) {
      if (PyUnicode_CompareWithASCIIString(side, "buy") == 0) return +1;
      if (PyUnicode_CompareWithASCIIString(side, "sell") == 0) return -1;
      if (PyUnicode_GetLength(side) == 0) return 0;
    } else if (const double sign = number(side); sign == 0 || std::abs(sign) == 1) {
      return int64_t(sign);
    }
    refuse_trades();
  }

  [[noreturn]] static void refuse_trades() {
    PyErr_Clear();
    raise_error(
        "`trades` is a list of (price, size, side), where the side is the aggressor: \"buy\", \"sell\" or None. Each "
        "may "
        "end with its own time.");
  }
};

}  // namespace leadline

// A live forecaster, for its own bindings and for a paper account's.
#pragma once

#include <string>
#include <vector>

#include "arguments.hpp"
#include "data/feed.hpp"
#include "nn/forecast.hpp"

namespace leadline {

// A state as plain lists of numbers, which do not depend on the compiler's layout. As a visitor, it appends each
// field to the lists or, when restoring, overwrites the field from them.
struct SavedState {
  std::vector<double> floats;
  std::vector<int64_t> ints;
  bool restoring = false;
  size_t next_float = 0, next_int = 0;

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (visit(fields), ...);
  }

  template <typename Field>
  void visit(Field& field) {
    if constexpr (std::is_array_v<Field>) {
      for (auto& item : field) visit(item);
    } else if constexpr (std::is_floating_point_v<Field>) {
      exchange(field, floats, next_float);
    } else {
      exchange(field, ints, next_int);
    }
  }

  template <typename Field, typename Stored>
  void exchange(Field& field, std::vector<Stored>& stored, size_t& next) {
    if (!restoring) return stored.push_back(Stored(field));
    field = Field(stored.at(next++));
  }
};

// Reads a user's own features from Python, by name.
class ExtraInputs : public ExtraScaling {
 public:
  ExtraInputs(std::vector<std::string> names, int64_t first, std::vector<int64_t> sources, std::vector<double> centres,
              std::vector<double> inverse_scales, double limit)
      : ExtraScaling(names.size(), first, sources, centres, inverse_scales, limit), names_(names) {
    expected_ = names.empty() ? "None, since the run learned from no extra features" : "a number or NaN for each of";
    for (const std::string& name : names) expected_ += (&name == &names[0] ? " " : ", ") + name;
  }

  void read(nb::handle features) {
    if (!read_features(names_, features, values)) reject("features", expected_.c_str(), features);
  }

  // Takes the values from among those of a paper account, which has checked them.
  void gather(const std::vector<double>& all, const std::vector<int64_t>& places) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = all.at(places.at(i));
  }

 private:
  std::vector<std::string> names_;
  std::string expected_;
};

class Stream {
 public:
  // `python_outputs(inputs, reset)` gives the outputs of the models that have no chain. It may be None.
  Stream(const Feed& feed, const ExtraInputs& extra, std::vector<Chain> chains, ExpectedMove expected_move,
         nb::object python_outputs, nb::object warn)
      : feed(feed),
        extra_(extra),
        chains_(chains),
        expected_move_(expected_move),
        python_outputs_(python_outputs),
        warn_(warn) {
    require_fit(extra.first() <= feed.width() && expected_move.volatility_column < width());
    require_fit(horizons() && int64_t(expected_move.size_weights.size()) == horizons());
    forecasts_.resize(kForecasts * horizons());
    nans_.resize(forecasts_.size(), NAN);
    for (const Chain& chain : chains) {
      if (chain.inputs() != width() || (chain.outputs() != 2 * horizons() && chain.outputs() != 3 * horizons())) {
        throw std::invalid_argument("a chain does not fit the feed or the other chains");
      }
    }
  }

  nb::object step(nb::handle ts, nb::handle bid_px, nb::handle bid_sz, nb::handle ask_px, nb::handle ask_sz,
                  nb::handle buy_volume, nb::handle sell_volume, nb::handle trade_count, nb::handle out,
                  nb::handle features) {
    if (feed.takes_bars()) raise_error("This model learned from bars. Call step_bar.");
    LevelsOf<double> book = {};
    read_side("bid_px", bid_px, "bid_sz", bid_sz, book.bid);
    read_side("ask_px", ask_px, "ask_sz", ask_sz, book.ask);
    const TradeTotals traded = {read_number("buy_volume", buy_volume), read_number("sell_volume", sell_volume),
                                read_number("trade_count", trade_count)};
    const nb::object result = result_vector(out, horizons());
    extra_.read(features);
    return finish(feed.step(read_time(ts), book, traded), result);
  }

  nb::object step_bar(nb::handle ts, nb::handle open, nb::handle high, nb::handle low, nb::handle close,
                      nb::handle volume, nb::handle out, nb::handle features) {
    if (!feed.takes_bars()) raise_error("This model learned from books. Call step.");
    const BarOf<double> bar = {read_number("open", open), read_number("high", high), read_number("low", low),
                               read_number("close", close), read_number("volume", volume)};
    const nb::object result = result_vector(out, horizons());
    extra_.read(features);
    return finish(feed.step(read_time(ts), bar), result);
  }

  // Takes an update that is already checked: a bar, or a book and its trades. Returns [horizons, kForecasts].
  template <typename... Update>
  const float* advance(const std::vector<double>& features, const std::vector<int64_t>& places, int64_t ts,
                       const Update&... update) {
    extra_.gather(features, places);
    return forecast_update(feed.step(ts, update...));
  }

  int64_t horizons() const { return expected_move_.slopes.size(); }

  nb::object p_move() const { return last(kMove); }
  nb::object expected_move() const { return last(kExpectedMove); }

  // Runs events that the feed has already turned into inputs. Each row of `outputs` holds what `python_outputs` gave
  // for its event, and is overwritten with the forecasts.
  void catch_up(In<float, 2> inputs, In<bool, 1> reset, Out<float, 2> outputs) {
    require_shape("inputs", inputs, {reset.size(), size_t(width())});
    require_shape("outputs", outputs, {reset.size(), forecasts_.size()});
    nb::gil_scoped_release release;
    for (size_t i = 0; i < reset.size(); ++i) {
      std::copy_n(&outputs(i, 0), forecasts_.size(), forecasts_.data());
      forecast(&inputs(i, 0), reset(i));
      std::copy_n(forecasts_.data(), forecasts_.size(), &outputs(i, 0));
    }
  }

  void visit(SavedState& state) {
    feed.visit(state);
    for (int64_t h = 0; h < horizons(); ++h) {
      float* forecast = &forecasts_[kForecasts * h];
      state(forecast[kUp], forecast[kMove]);
      if (expected_move_.volatility_column >= 0) {
        state(forecast[kExpectedMove]);
      } else {  // it follows from the probabilities
        forecast[kExpectedMove] = expected_move_(h, forecast, 0);
      }
    }
    for (Chain& chain : chains_) {
      for (const auto& stage : chain.stages) {
        for (float& value : stage->state) state(value);
      }
    }
  }

  Feed feed;

 private:
  int64_t width() const { return feed.width() + extra_.width(); }

  const float* last_result() const {
    return is_event(feed.status()) || feed.status() == kUnchanged ? forecasts_.data() : nans_.data();
  }

  nb::object last(Forecast which) const {
    const nb::object result = result_vector(nb::none(), horizons());
    write_vector(result, last_result() + which, kForecasts);
    return result;
  }

  nb::object finish(Status status, const nb::object& result) {
    write_vector(result, forecast_update(status), kForecasts);
    return result;
  }

  const float* forecast_update(Status status) {
    if (is_event(status)) {
      const float* inputs = extra_.merged(feed.inputs(), feed.width());
      try {
        start_outputs(inputs, status == kFirst);
      } catch (...) {
        feed.reset();  // an interrupt left the feed an event ahead of the networks
        throw;
      }
      forecast(inputs, status == kFirst);
      if (std::any_of(forecasts_.begin(), forecasts_.end(), [](float p) { return std::isnan(p); })) {
        feed.reset();
        raise_error("The model's forecast is not finite, so its weights are damaged. Load the run again.");
      }
    }
    if (const int unreported = feed.check.warnings & ~warned_) {
      warned_ |= unreported;
      warn_(unreported);
    }
    return last_result();
  }

  void start_outputs(const float* values, bool reset) {
    std::fill(forecasts_.begin(), forecasts_.end(), 0.f);
    if (python_outputs_.is_none()) return;
    const nb::object inputs = result_vector(nb::none(), width());
    write_vector(inputs, values, 1);
    const auto outputs = nb::cast<In<float, 1>>(python_outputs_(inputs, reset));
    require_length(forecasts_.size(), outputs);
    std::copy_n(outputs.data(), forecasts_.size(), forecasts_.data());
  }

  void forecast(const float* inputs, bool reset) {
    finish_forecasts(chains_, expected_move_, inputs, reset, forecasts_.data());
  }

  ExtraInputs extra_;
  std::vector<Chain> chains_;
  ExpectedMove expected_move_;
  nb::object python_outputs_, warn_;
  Floats forecasts_, nans_;  // [horizons, kForecasts]
  int warned_ = 0;           // SanityCheck::Warning bits
};

}  // namespace leadline

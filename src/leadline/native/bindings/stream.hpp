// A live forecaster, for its own bindings and for a paper account's.
#pragma once

#include <string>
#include <vector>

#include "arguments.hpp"
#include "data/feed.hpp"
#include "nn/stages.hpp"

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

// A user's own features, which become inputs as in `WithExtra` of features/extra.py.
class ExtraInputs {
 public:
  ExtraInputs(std::vector<std::string> names, int64_t first, std::vector<int64_t> sources, std::vector<double> centres,
              std::vector<double> inverse_scales, double limit)
      : first_(first),
        names_(names),
        sources_(sources),
        centres_(centres),
        inverse_scales_(inverse_scales),
        limit_(limit) {
    values_.resize(names.size());
    require_fit(first >= 0 && centres.size() == sources.size() && inverse_scales.size() == sources.size());
    for (const int64_t source : sources) require_fit(size_t(source) < names.size());
    expected_ = names.empty() ? "None, since the run learned from no extra features" : "a number or NaN for each of";
    for (const std::string& name : names) expected_ += (&name == &names[0] ? " " : ", ") + name;
  }

  int64_t first() const { return first_; }
  int64_t width() const { return sources_.size(); }

  void read(nb::handle features) {
    if (!read_features(names_, features, values_)) reject("features", expected_.c_str(), features);
  }

  // Takes the values from among those of a paper account, which has checked them.
  void gather(const std::vector<double>& values, const std::vector<int64_t>& places) {
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = values.at(places.at(i));
  }

  const float* merged(const Feed& feed) {
    if (sources_.empty()) return feed.inputs();
    inputs_.resize(feed.width() + width());
    float* out = std::copy_n(feed.inputs(), first_, inputs_.data());
    for (int64_t i = 0; i < width(); ++i) {
      const double scaled = (values_[sources_[i]] - centres_[i]) * inverse_scales_[i];
      *out++ = std::isnan(scaled) ? 0 : std::clamp(scaled, -limit_, limit_);
    }
    std::copy(feed.inputs() + first_, feed.inputs() + feed.width(), out);
    return inputs_.data();
  }

 private:
  int64_t first_;
  std::vector<std::string> names_;
  std::vector<int64_t> sources_;
  std::vector<double> centres_, inverse_scales_, values_;
  double limit_;
  std::string expected_;
  Floats inputs_;
};

class Stream {
 public:
  // `python_logits(inputs, reset)` gives the residual logits of the networks that have no chain. It may be None.
  Stream(const Feed& feed, const ExtraInputs& extra, std::vector<Chain> chains, nb::object python_logits,
         nb::object warn)
      : feed(feed), extra_(extra), chains_(chains), python_logits_(python_logits), warn_(warn) {
    require_fit(extra.first() <= feed.width());
    probabilities_.resize(chains.at(0).outputs());
    nans_.resize(probabilities_.size(), NAN);
    for (const Chain& chain : chains) {
      if (chain.inputs() != width() || chain.outputs() != 2 * horizons()) {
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

  // Takes an update that is already checked: a bar, or a book and its trades. Returns [horizons, 2].
  template <typename... Update>
  const float* advance(const std::vector<double>& features, const std::vector<int64_t>& places, int64_t ts,
                       const Update&... update) {
    extra_.gather(features, places);
    return forecast_update(feed.step(ts, update...));
  }

  int64_t horizons() const { return probabilities_.size() / 2; }

  nb::object p_move() const {
    const nb::object result = result_vector(nb::none(), horizons());
    write_vector(result, last_result() + 1, 2);
    return result;
  }

  // Runs events that the feed has already turned into inputs. Each row of `logits` holds what `python_logits` gave for
  // its event, and is overwritten with the probabilities.
  void catch_up(In<float, 2> inputs, In<bool, 1> reset, Out<float, 2> logits) {
    require_shape("inputs", inputs, {reset.size(), size_t(width())});
    require_shape("logits", logits, {reset.size(), probabilities_.size()});
    nb::gil_scoped_release release;
    for (size_t i = 0; i < reset.size(); ++i) {
      std::copy_n(&logits(i, 0), probabilities_.size(), probabilities_.data());
      forecast(&inputs(i, 0), reset(i));
      std::copy_n(probabilities_.data(), probabilities_.size(), &logits(i, 0));
    }
  }

  void visit(SavedState& state) {
    feed.visit(state);
    for (float& value : probabilities_) state(value);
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
    return is_event(feed.status()) || feed.status() == kUnchanged ? probabilities_.data() : nans_.data();
  }

  nb::object finish(Status status, const nb::object& result) {
    write_vector(result, forecast_update(status), 2);
    return result;
  }

  const float* forecast_update(Status status) {
    if (is_event(status)) {
      const float* inputs = extra_.merged(feed);
      try {
        start_logits(inputs, status == kFirst);
      } catch (...) {
        feed.reset();  // an interrupt left the feed an event ahead of the networks
        throw;
      }
      forecast(inputs, status == kFirst);
      if (std::any_of(probabilities_.begin(), probabilities_.end(), [](float p) { return std::isnan(p); })) {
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

  void start_logits(const float* values, bool reset) {
    std::fill(probabilities_.begin(), probabilities_.end(), 0.f);
    if (python_logits_.is_none()) return;
    const nb::object inputs = result_vector(nb::none(), width());
    write_vector(inputs, values, 1);
    const auto logits = nb::cast<In<float, 1>>(python_logits_(inputs, reset));
    require_length(probabilities_.size(), logits);
    std::copy_n(logits.data(), probabilities_.size(), probabilities_.data());
  }

  // Adds the chains' logits to those that `probabilities_` holds, and turns them into probabilities.
  void forecast(const float* inputs, bool reset) {
    for (Chain& chain : chains_) chain.add_logits(inputs, reset, probabilities_.data());
    for (float& value : probabilities_) value = sigmoid(value);
  }

  ExtraInputs extra_;
  std::vector<Chain> chains_;
  nb::object python_logits_, warn_;
  Floats probabilities_, nans_;  // [horizons, 2]
  int warned_ = 0;               // SanityCheck::Warning bits
};

}  // namespace leadline

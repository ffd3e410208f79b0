// From a feed's inputs to forecasts, for a live stream and for an exported library. An event allocates nothing.
#pragma once

#include "data/features.hpp"
#include "stages.hpp"

namespace leadline {

// A user's own features, which become inputs as in `WithExtra` of features/extra.py.
class ExtraScaling {
 public:
  ExtraScaling(size_t count, int64_t first, std::vector<int64_t> sources, std::vector<double> centres,
               std::vector<double> inverse_scales, double limit)
      : values(count),
        first_(first),
        sources_(sources),
        centres_(centres),
        inverse_scales_(inverse_scales),
        limit_(limit),
        inputs_(kBookFeatures + kBookMidFeatures + kLevelFeatures + sources.size()) {
    require_fit(first >= 0 && centres.size() == sources.size() && inverse_scales.size() == sources.size());
    for (const int64_t source : sources) require_fit(size_t(source) < count);
  }

  std::vector<double> values;  // the latest of each

  int64_t first() const { return first_; }
  int64_t width() const { return sources_.size(); }

  const float* merged(const float* built_in, int count) {
    if (sources_.empty()) return built_in;
    float* out = std::copy_n(built_in, first_, inputs_.data());
    for (int64_t i = 0; i < width(); ++i) {
      const double scaled = (values[sources_[i]] - centres_[i]) * inverse_scales_[i];
      *out++ = std::isnan(scaled) ? 0 : std::clamp(scaled, -limit_, limit_);
    }
    std::copy(built_in + first_, built_in + count, out);
    return inputs_.data();
  }

 private:
  int64_t first_;
  std::vector<int64_t> sources_;
  std::vector<double> centres_, inverse_scales_;
  double limit_;
  Floats inputs_;
};

// What a stream holds for each horizon. Until the forecast is made, these are two logits and the size head's output.
enum Forecast : int { kUp, kMove, kExpectedMove, kForecasts };

// The twin of `forecasts` in forecast/expected_move.py.
struct ExpectedMove {
  Floats slopes, size_weights;
  int64_t volatility_column;  // or -1 if the features have none
  bool has_size_head;

  float operator()(int64_t horizon, const float* forecast, float volatility) const {
    const float signed_probability = forecast[kMove] * (2 * forecast[kUp] - 1);
    const float size = has_size_head ? forecast[kExpectedMove] : signed_probability;
    return signed_probability * slopes[horizon] + size * volatility * size_weights[horizon];
  }
};

// Adds the chains' outputs to those that `forecasts` holds as [horizons, kForecasts], and turns them into forecasts.
inline void finish_forecasts(std::vector<Chain>& chains, const ExpectedMove& expected_move, const float* inputs,
                             bool reset, float* forecasts) {
  const int64_t horizons = expected_move.slopes.size(), column = expected_move.volatility_column;
  for (Chain& chain : chains) chain.add_outputs(inputs, reset, horizons, kForecasts, forecasts);
  const float volatility = column < 0 ? 0 : std::exp(inputs[column]);
  for (int64_t h = 0; h < horizons; ++h) {
    float* forecast = forecasts + kForecasts * h;
    forecast[kUp] = sigmoid(forecast[kUp]), forecast[kMove] = sigmoid(forecast[kMove]);
    forecast[kExpectedMove] = expected_move(h, forecast, volatility);
  }
}

}  // namespace leadline

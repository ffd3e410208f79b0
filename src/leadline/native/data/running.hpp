// The small arithmetic that book and bar features share.
#pragma once

#include <algorithm>
#include <cmath>

namespace leadline {

// Features are float32, so their logarithms need no more digits than that. These are the bulk of their cost.
inline double log32(double x) { return x == 1 ? 0 : std::log(float(x)); }
inline double log_1p(double x) { return log32(1 + x); }

inline double squash(double x) { return std::copysign(log_1p(std::abs(x)), x); }

// Counts a segment's events, so that its running means are not biased at the start.
class Running {
 protected:
  // A plain mean until `window` events have passed.
  void follow(double& mean, double value, double window) const { mean += (value - mean) / std::min(events_, window); }

  double events_ = 0;
};

}  // namespace leadline

// Bindings for features and the synthetic market.
#include "arrays.hpp"
#include "data/bar_features.hpp"
#include "data/features.hpp"
#include "data/level_inputs.hpp"
#include "data/synthetic.hpp"

using namespace leadline;

namespace {

void run_features(FeatureState<int64_t>& state, In<int64_t, 1> ts, In<int64_t, 3> levels, In<double, 2> traded,
                  In<bool, 1> reset, Out<float, 2> out) {
  const size_t events = ts.size();
  require_shape("levels", levels, {events, 4, kLevels});
  require_shape("traded", traded, {events, 3});
  require_shape("reset", reset, {events});
  require_shape("out", out, {events, kFeatures});
  nb::gil_scoped_release release;
  const Levels* books = reinterpret_cast<const Levels*>(levels.data());
  for (size_t i = 0; i < events; ++i) {
    if (reset(i)) state.reset();
    state.step(ts(i), books[i], {traded(i, 0), traded(i, 1), traded(i, 2)}, &out(i, 0));
  }
}

void run_bar_features(BarFeatureState& state, In<int64_t, 1> ts, In<int64_t, 2> bars, In<bool, 1> reset,
                      Out<float, 2> out) {
  require_shape("bars", bars, {ts.size(), 5});
  require_length(ts.size(), reset);
  require_shape("out", out, {ts.size(), kBarFeatures});
  nb::gil_scoped_release release;
  for (size_t i = 0; i < ts.size(); ++i) {
    if (reset(i)) state.reset();
    state.step(ts(i), reinterpret_cast<const BarOf<int64_t>*>(bars.data())[i], &out(i, 0));
  }
}

void level_inputs(LevelInputState& state, In<int64_t, 3> levels, In<bool, 1> reset, Out<float, 2> out) {
  require_shape("levels", levels, {reset.size(), 4, kLevels});
  require_shape("out", out, {reset.size(), kLevelInputs});
  nb::gil_scoped_release release;
  for (size_t i = 0; i < reset.size(); ++i) {
    if (reset(i)) state.reset();
    state.step(reinterpret_cast<const Levels*>(levels.data())[i], &out(i, 0));
  }
}

void synthesize(uint64_t seed, double edge, Out<int64_t, 1> wait_ns, Out<int64_t, 3> levels, Out<int64_t, 2> prints) {
  const size_t events = wait_ns.size();
  require_shape("levels", levels, {events, 4, kLevels});
  require_shape("prints", prints, {events, 4});
  nb::gil_scoped_release release;
  SyntheticMarket market(seed, edge);
  Levels* books = reinterpret_cast<Levels*>(levels.data());
  Prints* traded = reinterpret_cast<Prints*>(prints.data());
  for (size_t i = 0; i < events; ++i) wait_ns(i) = market.step(books[i], traded[i]);
}

}  // namespace

void bind_data(nb::module_& module) {
  module.def("synthesize", &synthesize, "seed"_a, "edge"_a, "wait_ns"_a.noconvert(), "levels"_a.noconvert(),
             "prints"_a.noconvert());
  nb::class_<LevelInputState>(module, "LevelInputState")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &level_inputs, "levels"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<BarFeatureState>(module, "BarFeatureState")
      .def(nb::init<>())
      .def("run", &run_bar_features, "ts"_a, "bars"_a, "reset"_a, "out"_a.noconvert());
  nb::class_<FeatureState<int64_t>>(module, "FeatureState")
      .def(nb::init<double>(), "ticks_per_unit"_a)
      .def("run", &run_features, "ts"_a, "levels"_a, "traded"_a, "reset"_a, "out"_a.noconvert());
}

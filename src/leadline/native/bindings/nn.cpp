// Bindings that run the recurrences over a batch, and that build a live network's stages from its weights.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "nn/stages.hpp"
#include "nn/trees.hpp"

namespace {

using Sequence = In<float, 3>;  // [batch, seq_len, width]

// The sizes of one call, taken from its first sequence.
struct Batch {
  size_t size, seq_len, width;

  Batch(const Sequence& first, const In<bool, 2>& reset)
      : size(first.shape(0)), seq_len(first.shape(1)), width(first.shape(2)) {
    require_shape("reset", reset, {size, seq_len});
  }

  template <typename... Arrays>
  void require_sequences(const Arrays&... arrays) const {
    (require_shape("sequence", arrays, {size, seq_len, width}), ...);
  }

  template <typename... Arrays>
  void require_states(const Arrays&... arrays) const {
    (require_shape("state", arrays, {size, width}), ...);
  }

  void require_cell(const In<float, 2>& recurrent, const In<float, 1>& rate) const {
    require_shape("recurrent", recurrent, {width, width});
    require_shape("rate", rate, {width});
  }

  // Calls `recurrence` for each sequence, with that sequence's part of every array. All share a plain pointer.
  template <typename Recurrence, typename... Arguments>
  void run(int64_t threads, Recurrence recurrence, const Arguments&... arguments) const {
    nb::gil_scoped_release release;
    leadline::parallel_for(size, threads, [&](int64_t b) { recurrence(seq_len, width, part(arguments, b)...); });
  }

  template <typename Array>
  auto part(const Array& array, int64_t b) const {
    return array.data() + b * (array.size() / size);
  }
  const float* part(const float* shared, int64_t) const { return shared; }
};

void scan_forward(Sequence z, Sequence v, In<bool, 2> reset, In<float, 2> initial, Out<float, 3> states,
                  int64_t threads) {
  const Batch batch(z, reset);
  batch.require_sequences(v, states);
  batch.require_states(initial);
  batch.run(threads, leadline::scan_forward, z, v, reset, initial, states);
}

void scan_backward(Sequence z, Sequence v, In<bool, 2> reset, In<float, 2> initial, Sequence states, Sequence d_states,
                   Out<float, 3> d_z, Out<float, 3> d_v, Out<float, 2> d_initial, int64_t threads) {
  const Batch batch(z, reset);
  batch.require_sequences(v, states, d_states, d_z, d_v);
  batch.require_states(initial, d_initial);
  batch.run(threads, leadline::scan_backward, z, v, reset, initial, states, d_states, d_z, d_v, d_initial);
}

void cfc_forward(Sequence drive, In<float, 2> transposed, In<float, 1> rate, In<bool, 2> reset, In<float, 2> initial,
                 Out<float, 3> states, Out<float, 3> h_prevs, Out<float, 3> targets, int64_t threads) {
  const Batch batch(drive, reset);
  batch.require_cell(transposed, rate);
  batch.require_sequences(states, h_prevs, targets);
  batch.require_states(initial);
  batch.run(threads, leadline::cfc_forward, drive, transposed.data(), rate.data(), reset, initial, states, h_prevs,
            targets);
}

void cfc_backward(In<float, 2> recurrent, In<float, 1> rate, In<bool, 2> reset, Sequence h_prevs, Sequence targets,
                  Sequence d_states, Out<float, 3> d_drive, Out<float, 2> d_rate, Out<float, 2> d_initial,
                  int64_t threads) {
  const Batch batch(h_prevs, reset);
  batch.require_cell(recurrent, rate);
  batch.require_sequences(targets, d_states, d_drive);
  batch.require_states(d_rate, d_initial);
  batch.run(threads, leadline::cfc_backward, recurrent.data(), rate.data(), reset, h_prevs, targets, d_states, d_drive,
            d_rate, d_initial);
}

}  // namespace

void bind_nn(nb::module_& module) {
  module.def("scan_forward", &scan_forward, "z"_a, "v"_a, "reset"_a, "initial"_a, "states"_a.noconvert(), "threads"_a);
  module.def("scan_backward", &scan_backward, "z"_a, "v"_a, "reset"_a, "initial"_a, "states"_a, "d_states"_a,
             "d_z"_a.noconvert(), "d_v"_a.noconvert(), "d_initial"_a.noconvert(), "threads"_a);
  module.def("cfc_forward", &cfc_forward, "drive"_a, "transposed"_a, "rate"_a, "reset"_a, "initial"_a,
             "states"_a.noconvert(), "h_prevs"_a.noconvert(), "targets"_a.noconvert(), "threads"_a);
  module.def("cfc_backward", &cfc_backward, "recurrent"_a, "rate"_a, "reset"_a, "h_prevs"_a, "targets"_a, "d_states"_a,
             "d_drive"_a.noconvert(), "d_rate"_a.noconvert(), "d_initial"_a.noconvert(), "threads"_a);
}

void bind_stages(nb::module_& module) {
  using namespace leadline;
  nb::class_<Dense>(module, "Dense").def("__init__", [](Dense* self, In<float, 2> weight, In<float, 1> bias) {
    require_length(weight.shape(0), bias);
    require_fit(weight.size() > 0);
    new (self) Dense(weight.data(), bias.data(), weight.shape(0), weight.shape(1));
  });
  nb::class_<Stage>(module, "Stage");
  nb::class_<Chain>(module, "Chain").def(nb::init<std::vector<StagePtr>, Floats>());
  nb::class_<Trees>(module, "Trees")
      .def(
          "__init__",
          [](Trees* self, int64_t inputs, In<int32_t, 2> features, In<float, 2> values, std::vector<int64_t> starts) {
            require_shape("values", values, {features.shape(0), 2 * features.shape(1)});
            require_fit(!starts.empty() && starts.back() == int64_t(features.shape(0)));
            new (self) Trees(inputs, features.data(), values.data(), features.shape(1), starts);
          },
          "inputs"_a, "features"_a.noconvert(), "values"_a.noconvert(), "starts"_a, nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 4>())
      .def("stage", &Trees::stage)
      .def(
          "run",
          [](const Trees& trees, In<float, 2> rows, Out<float, 2> logits) {
            require_shape("rows", rows, {logits.shape(0), size_t(trees.inputs)});
            require_shape("logits", logits, {rows.shape(0), size_t(trees.outputs())});
            nb::gil_scoped_release release;
            for (size_t i = 0; i < rows.shape(0); ++i) trees(&rows(i, 0), &logits(i, 0));
          },
          "rows"_a, "logits"_a.noconvert());
  module.def("scale_stage", &scale_stage);
  module.def("linear_stage", &linear_stage);
  module.def("embedding_stage", &embedding_stage);
  module.def("skip_stage", &skip_stage);
  module.def("gate_stage", &gate_stage);
  module.def("state_space_stage", &state_space_stage);
  module.def("norm_stage", &norm_stage);
  module.def("pool_stage", &pool_stage);
  module.def("cfc_stage", &cfc_stage);
  module.def("gru_stage", &gru_stage);
  module.def("heads_stage", &heads_stage);
}

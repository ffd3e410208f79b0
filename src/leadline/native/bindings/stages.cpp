// Bindings that build a network's stages from its weights.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "nn/chain.hpp"

using namespace leadline;

namespace {

using Vector = In<float, 1>;
using StagePtr = std::shared_ptr<Stage>;

Floats floats(const Vector& values) { return Floats(values.data(), values.data() + values.size()); }

void require(bool sizes_fit) {
  if (!sizes_fit) throw std::invalid_argument("the sizes of a stage's weights do not fit each other");
}

}  // namespace

void bind_stages(nb::module_& module) {
  nb::class_<Dense>(module, "Dense").def("__init__", [](Dense* self, In<float, 2> weight, Vector bias) {
    require_length(weight.shape(0), bias);
    require(weight.size() > 0);
    new (self) Dense(weight.data(), bias.data(), weight.shape(0), weight.shape(1));
  });
  nb::class_<Stage>(module, "Stage");
  nb::class_<Chain>(module, "Chain").def("__init__", [](Chain* self, std::vector<StagePtr> stages, Vector weights) {
    for (const StagePtr& stage : stages) require(stage != nullptr);
    new (self) Chain(stages, floats(weights));
  });

  module.def("scale_stage", [](int64_t inputs, int64_t first, Vector centre, Vector inverse, float clip) -> StagePtr {
    require(centre.size() == inverse.size() && first >= 0 && first + int64_t(centre.size()) <= inputs && clip > 0);
    return std::make_shared<Scale>(inputs, first, floats(centre), floats(inverse), clip);
  });
  module.def("linear_stage", [](const Dense& dense) -> StagePtr { return std::make_shared<Linear>(dense); });
  module.def("gate_stage", [](const Dense& score) -> StagePtr {
    require(score.inputs == score.outputs);
    return std::make_shared<FeatureGate>(score);
  });
  module.def("state_space_stage", [](const Dense& in, const Dense& gates, const Dense& out) -> StagePtr {
    require(gates.inputs == in.outputs && gates.outputs == 2 * out.inputs && out.outputs == in.outputs);
    return std::make_shared<StateSpace>(in, gates, out);
  });
  module.def("norm_stage", [](Vector weight, Vector bias, float epsilon) -> StagePtr {
    require(weight.size() == bias.size());
    return std::make_shared<LayerNorm>(floats(weight), floats(bias), epsilon);
  });
  module.def("pool_stage", [](Vector query, float decay_logit) -> StagePtr {
    return std::make_shared<AttentionPool>(floats(query), decay_logit);
  });
  module.def("cfc_stage", [](const Dense& drive, const Dense& recurrent, Vector rate) -> StagePtr {
    require(recurrent.inputs == drive.outputs && recurrent.outputs == drive.outputs);
    require_length(drive.outputs, rate);
    return std::make_shared<Cfc>(drive, recurrent, floats(rate));
  });
  module.def("gru_stage", [](const Dense& drive, const Dense& recurrent) -> StagePtr {
    require(recurrent.outputs == drive.outputs && recurrent.outputs == 3 * recurrent.inputs);
    return std::make_shared<Gru>(drive, recurrent);
  });
  module.def("heads_stage", [](const Dense& hidden, std::vector<Dense> readouts, const Dense& skip) -> StagePtr {
    const int64_t heads = readouts.size();
    require(skip.inputs == hidden.inputs && skip.outputs == 2 * heads);
    for (const Dense& readout : readouts) require(readout.outputs == 4 && readout.inputs * heads == hidden.outputs);
    return std::make_shared<GatedHeads>(hidden, readouts, skip);
  });
}

#include "arrays.hpp"
#include "simd.hpp"

NB_MODULE(_core, module) {
  module.def("instruction_set", &leadline::instruction_set);
  bind_copies(module);
  bind_data(module);
  bind_nn(module);
  bind_plasticity(module);
  bind_sim(module);
  bind_stages(module);
  bind_stream(module);
}

// Plasticity's GPU entry points, in the order of their launches.
#include "plasticity.hpp"

using namespace leadline::plasticity;

inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void fill_tables(const Batch* batch_ptr) {
  const Batch batch = *batch_ptr;
  if (thread_index() < batch.table_count) fill_table(batch, thread_index());
}

extern "C" __global__ void trace_cells(const Batch* batch_ptr) {
  const Batch batch = *batch_ptr;
  const int64_t thread = thread_index();
  if (thread < batch.trial_count * batch.cells) trace_cell(batch, thread / batch.cells, thread % batch.cells);
}

extern "C" __global__ void update_synapses(const Batch* batch_ptr) {
  const Batch batch = *batch_ptr;
  const int64_t thread = thread_index();
  if (thread >= batch.trial_count * batch.synapses) return;
  const int64_t index = thread / batch.synapses, i = thread % batch.synapses;
  const Trial& trial = batch.trials[index];
  const float delta = batch.before[trial.before_row * batch.synapses + i], *factors = batch.factors + 2 * index;
  const float trace = batch.sampled[index * batch.cells + batch.sources[i]];
  const bool learns = batch.compartments[i] == trial.compartment;
  batch.after[thread] =
      trial.frozen ? delta : updated_delta(delta, batch.base[i], trace, learns, factors[0], factors[1]);
}

// The GPU's entry points of plasticity, launched in this order.
#include "plasticity.hpp"

using namespace leadline::plasticity;

inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void fill_tables(const Job* given) {
  const Job job = *given;
  if (thread_index() < job.table_count) fill_table(job, thread_index());
}

extern "C" __global__ void trace_cells(const Job* given) {
  const Job job = *given;
  const int64_t at = thread_index();
  if (at < job.trial_count * job.cells) trace_cell(job, at / job.cells, at % job.cells);
}

extern "C" __global__ void update_synapses(const Job* given) {
  const Job job = *given;
  const int64_t at = thread_index();
  if (at >= job.trial_count * job.synapses) return;
  const int64_t index = at / job.synapses, i = at % job.synapses;
  const Trial& trial = job.trials[index];
  const float delta = job.before[trial.before_row * job.synapses + i], *factors = job.factors + 2 * index;
  const float trace = job.sampled[index * job.cells + job.sources[i]];
  const bool learns = job.compartments[i] == trial.compartment;
  job.after[at] = trial.frozen ? delta : updated(delta, job.base[i], trace, learns, factors[0], factors[1]);
}

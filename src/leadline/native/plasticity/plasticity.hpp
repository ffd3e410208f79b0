// Eligibility traces and their one update, for the CPU and the GPU.
//
// A spike leaves a trace at exactly 1, since it adds 1 to something that is not negative and the cap is 1. So a trace
// depends only on the ticks since its last spike, and one table of repeated products serves every cell.
#pragma once

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
#else
#include <cstdint>
#endif

namespace leadline::plasticity {

// A row of `Job::trials`, in the order of TRIAL_FIELDS in plasticity/batch.py.
struct Trial {
  int64_t offsets_row, first_spike, first_command, commands, last_tick, table, first_snapshot, before_row;
  int64_t compartment;  // whose synapses learn, or -1
  int64_t frozen;
};

// In the order of JOB_FIELDS in plasticity/cuda.py.
struct Job {
  const Trial* trials;
  const float* factors;         // [trials, 2]: -eta and -floor
  const float* decays;          // [tables]
  const int64_t* table_starts;  // [tables + 1]
  const int64_t* offsets;       // [rows, cells + 1]: each cell's spikes, from its trial's first
  const int32_t* spikes;        // ticks
  const int32_t* commands;      // ticks
  const int32_t *sources, *compartments;
  const float *base, *before;
  float *tables, *snapshots, *sampled, *last, *after;
  int64_t trial_count, cells, synapses, table_count;
};

// A table reaches the last tick, or the point from which a product no longer changes.
inline void fill_table(const Job& job, int64_t table) {
  const float decay = job.decays[table];
  float trace = 1;
  const int64_t stop = job.table_starts[table + 1];
  for (int64_t at = job.table_starts[table]; at < stop; ++at, trace *= decay) job.tables[at] = trace;
}

inline void trace_cell(const Job& job, int64_t index, int64_t cell) {
  const Trial trial = job.trials[index];
  const int64_t* const ends = job.offsets + trial.offsets_row * (job.cells + 1) + cell;
  const int32_t* const spikes = job.spikes + trial.first_spike + ends[0];
  const float* const table = job.tables + job.table_starts[trial.table];
  const int64_t span = job.table_starts[trial.table + 1] - job.table_starts[trial.table];
  const int64_t count = ends[1] - ends[0];
  int64_t seen = 0;
  const auto after_tick = [&](int64_t tick) {
    while (seen < count && spikes[seen] <= tick) ++seen;
    if (!seen) return 0.f;
    const int64_t age = tick - spikes[seen - 1];
    return table[age < span ? age : span - 1];
  };
  float sampled = 0;
  for (int64_t i = 0; i < trial.commands; ++i) {
    sampled = after_tick(job.commands[trial.first_command + i]);
    job.snapshots[(trial.first_snapshot + i) * job.cells + cell] = sampled;
  }
  job.sampled[index * job.cells + cell] = sampled;
  job.last[index * job.cells + cell] = after_tick(trial.last_tick);
}

inline float updated(float delta, float base, float trace, bool learns, float minus_eta, float minus_floor) {
  const float update = minus_eta * trace, out = delta + (learns ? update : 0.f), lower = minus_floor * base;
  return out > lower ? out : lower;
}

}  // namespace leadline::plasticity

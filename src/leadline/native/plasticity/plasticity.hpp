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

// A row of `Batch::trials`. `_pack` in plasticity/backends.py lists these fields, and those of `Batch`, in this order.
struct Trial {
  int64_t offsets_row, first_spike, first_command, commands, last_tick, table, first_snapshot, before_row;
  int64_t compartment;  // the one whose synapses learn, or -1
  int64_t frozen;
};

struct Batch {
  const Trial* trials;
  const float* factors;         // [trials, 2]: -eta and -floor
  const float* decays;          // [tables]
  const int64_t* table_starts;  // [tables + 1]
  const int64_t* offsets;       // [rows, cells + 1]: where each cell's spikes start, from its trial's first
  const int32_t* spikes;        // ticks
  const int32_t* commands;      // ticks
  const int32_t *sources, *compartments;
  const float *base, *before;
  float *tables, *snapshots, *sampled, *last, *after;
  int64_t trial_count, cells, synapses, table_count;
};

// Entry k is the trace k ticks after a spike. A table ends at the last tick, or where the products stop changing.
inline void fill_table(const Batch& batch, int64_t table) {
  const float decay = batch.decays[table];
  float trace = 1;
  const int64_t stop = batch.table_starts[table + 1];
  for (int64_t i = batch.table_starts[table]; i < stop; ++i, trace *= decay) batch.tables[i] = trace;
}

inline void trace_cell(const Batch& batch, int64_t index, int64_t cell) {
  const Trial trial = batch.trials[index];
  const int64_t* const ends = batch.offsets + trial.offsets_row * (batch.cells + 1) + cell;
  const int32_t* const spikes = batch.spikes + trial.first_spike + ends[0];
  const float* const table = batch.tables + batch.table_starts[trial.table];
  const int64_t table_length = batch.table_starts[trial.table + 1] - batch.table_starts[trial.table];
  const int64_t count = ends[1] - ends[0];
  int64_t past_spikes = 0;
  const auto trace_after = [&](int64_t tick) {
    while (past_spikes < count && spikes[past_spikes] <= tick) ++past_spikes;
    if (!past_spikes) return 0.f;
    const int64_t age = tick - spikes[past_spikes - 1];
    return table[age < table_length ? age : table_length - 1];
  };
  float sampled = 0;
  for (int64_t i = 0; i < trial.commands; ++i) {
    sampled = trace_after(batch.commands[trial.first_command + i]);
    batch.snapshots[(trial.first_snapshot + i) * batch.cells + cell] = sampled;
  }
  batch.sampled[index * batch.cells + cell] = sampled;
  batch.last[index * batch.cells + cell] = trace_after(trial.last_tick);
}

inline float updated_delta(float delta, float base, float trace, bool learns, float minus_eta, float minus_floor) {
  const float update = minus_eta * trace, out = delta + (learns ? update : 0.f), lower = minus_floor * base;
  return out > lower ? out : lower;
}

}  // namespace leadline::plasticity

// The CPU back end of plasticity, which checks every index before it runs.
#include "plasticity/plasticity.hpp"

#include <cfenv>

#include "arrays.hpp"
#include "simd.hpp"

#if defined(__FAST_MATH__) || (defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ > 0 && __FLT_EVAL_METHOD__ < 16)
#error "Leadline needs float operations that are each rounded to their own type. Build it without fast-math or x87."
#endif

namespace {

using namespace leadline::plasticity;

// Another library may have made this thread flush subnormals or round otherwise. New threads inherit the mode.
struct DefaultFloats {
  std::fenv_t saved;
  void enter() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
  void exit(nb::args) { std::fesetenv(&saved); }
};

LEADLINE_CLONES void update_synapses(const Batch batch, int64_t index, float* __restrict after) {
  const Trial trial = batch.trials[index];
  const float* before = batch.before + trial.before_row * batch.synapses;
  const float* sampled = batch.sampled + index * batch.cells;
  const float minus_eta = batch.factors[2 * index], minus_floor = batch.factors[2 * index + 1];
  const auto compartment = int32_t(trial.compartment);
  if (trial.frozen) return void(std::copy_n(before, batch.synapses, after));
  for (int64_t i = 0; i < batch.synapses; ++i) {
    const bool learns = batch.compartments[i] == compartment;
    after[i] = updated_delta(before[i], batch.base[i], sampled[batch.sources[i]], learns, minus_eta, minus_floor);
  }
}

bool in_range(int64_t first, int64_t count, size_t size) {
  return first >= 0 && count >= 0 && first <= int64_t(size) && count <= int64_t(size) - first;
}

struct Sizes {
  size_t table_entries, offset_rows, spikes, commands, snapshots, before_rows;
};

bool stays_in_bounds(const Batch& batch, const Sizes& sizes) {
  const auto is_cell = [&](int32_t source) { return in_range(source, 1, batch.cells); };
  if (!std::all_of(batch.sources, batch.sources + batch.synapses, is_cell)) return false;
  const int64_t *const first = batch.table_starts, *const last = first + batch.table_count;
  if (*first != 0 || *last != int64_t(sizes.table_entries)) return false;
  if (std::adjacent_find(first, last + 1, [](int64_t start, int64_t next) { return next <= start; }) <= last)
    return false;
  return std::all_of(batch.trials, batch.trials + batch.trial_count, [&](const Trial& trial) {
    if (!in_range(trial.offsets_row, 1, sizes.offset_rows) || !in_range(trial.table, 1, batch.table_count) ||
        !in_range(trial.before_row, 1, sizes.before_rows) ||
        !in_range(trial.first_command, trial.commands, sizes.commands) ||
        !in_range(trial.first_snapshot, trial.commands, sizes.snapshots) || !in_range(trial.last_tick, 0, INT32_MAX)) {
      return false;
    }
    const int64_t* const ends = batch.offsets + trial.offsets_row * (batch.cells + 1);
    const int32_t* const ticks = batch.commands + trial.first_command;
    return ends[0] == 0 && std::is_sorted(ends, ends + batch.cells + 1) &&
           in_range(trial.first_spike, ends[batch.cells], sizes.spikes) &&
           std::is_sorted(ticks, ticks + trial.commands) &&
           (!trial.commands || ticks[trial.commands - 1] <= trial.last_tick);
  });
}

void run(In<int64_t, 2> trials, In<float, 2> factors, In<float, 1> decays, In<int64_t, 1> table_starts,
         In<int64_t, 2> offsets, In<int32_t, 1> spikes, In<int32_t, 1> commands, In<int32_t, 1> sources,
         In<int32_t, 1> compartments, In<float, 1> base, In<float, 2> before, Out<float, 1> tables,
         Out<float, 2> snapshots, Out<float, 2> sampled, Out<float, 2> last, Out<float, 2> after, int64_t threads) {
  const size_t count = trials.shape(0), cells = sampled.shape(1), synapses = sources.shape(0);
  require_shape("trials", trials, {count, sizeof(Trial) / sizeof(int64_t)});
  require_shape("factors", factors, {count, 2});
  require_shape("table_starts", table_starts, {decays.shape(0) + 1});
  require_shape("offsets", offsets, {offsets.shape(0), cells + 1});
  require_length(synapses, compartments, base);
  require_shape("before", before, {before.shape(0), synapses});
  require_shape("snapshots", snapshots, {snapshots.shape(0), cells});
  require_shape("sampled", sampled, {count, cells});
  require_shape("last", last, {count, cells});
  require_shape("after", after, {count, synapses});
  // clang-format off
  const Batch batch{reinterpret_cast<const Trial*>(trials.data()), factors.data(), decays.data(), table_starts.data(),
                offsets.data(), spikes.data(), commands.data(), sources.data(), compartments.data(), base.data(),
                before.data(), tables.data(), snapshots.data(), sampled.data(), last.data(), after.data(),
                int64_t(count), int64_t(cells), int64_t(synapses), int64_t(decays.shape(0))};
  // clang-format on
  if (!stays_in_bounds(batch, {tables.shape(0), offsets.shape(0), spikes.shape(0), commands.shape(0),
                               snapshots.shape(0), before.shape(0)})) {
    throw std::invalid_argument("plasticity: an index is out of bounds");
  }
  nb::gil_scoped_release release;
  leadline::parallel_for(batch.table_count, threads, [&](int64_t table) { fill_table(batch, table); });
  leadline::parallel_for(batch.trial_count, threads, [&](int64_t index) {
    for (int64_t cell = 0; cell < batch.cells; ++cell) trace_cell(batch, index, cell);
    update_synapses(batch, index, batch.after + index * batch.synapses);
  });
}

}  // namespace

void bind_plasticity(nb::module_& module) {
  nb::class_<DefaultFloats>(module, "DefaultFloats")
      .def(nb::init<>())
      .def("__enter__", &DefaultFloats::enter)
      .def("__exit__", &DefaultFloats::exit);
  module.def("plasticity", &run, "trials"_a, "factors"_a, "decays"_a, "table_starts"_a, "offsets"_a, "spikes"_a,
             "commands"_a, "sources"_a, "compartments"_a, "base"_a, "before"_a, "tables"_a.noconvert(),
             "snapshots"_a.noconvert(), "sampled"_a.noconvert(), "last"_a.noconvert(), "after"_a.noconvert(),
             "threads"_a);
}

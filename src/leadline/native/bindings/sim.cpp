// Bindings for the simulator. Its structures cross the boundary as rows of eight-byte words.
#include "boundary.hpp"
#include "layout.hpp"
#include "sim/simulator.hpp"
#include "simd.hpp"

using namespace leadline::sim;

namespace {

template <template <typename> class View, typename Number>
__attribute__((flatten)) void run_one(const Job job, int64_t index) {
  const int64_t own = index * (1 + job.members);
  const Terms terms = job.terms[index];
  Account account = job.accounts[own];
  run_account<View, Number>(job, index, terms, account, job.orders + own * job.slots);
  job.accounts[own] = account;
}

template <typename Number>
void simulate(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 1> trade_event, In<int64_t, 1> trade_price_nanos,
              In<int64_t, 1> trade_size, In<int8_t, 1> trade_side, In<float, 2> moves, In<int64_t, 1> targets,
              In<int64_t, 1> outage_ts, In<int64_t, 2> file, In<int64_t, 2> terms, Out<int64_t, 3> accounts,
              Out<int64_t, 4> orders, Out<int64_t, 4> used, Out<int64_t, 3> journal, Out<int64_t, 1> journal_counts,
              int64_t first, bool keeps_orders, int64_t offset, int64_t tick_nanos, int64_t next_segment_ts,
              int64_t threads) {
  const size_t rows = ts.size(), count = terms.shape(0), group = accounts.shape(1), slots = orders.shape(2);
  const bool is_bars = values.shape(1) == Bar<Number>::kWidth;
  require_shape("values", values, {rows, size_t(is_bars ? Bar<Number>::kWidth : Book<Number>::kWidth)});
  require_length(trade_event.size(), trade_price_nanos, trade_size, trade_side);
  require_shape("moves", moves, {rows});
  require_shape("file", file, {file.shape(0), kWords<FileOrder>});
  require_shape("terms", terms, {count, kWords<Terms>});
  require_shape("accounts", accounts, {count, group, kWords<Account>});
  require_shape("orders", orders, {count, group, slots, kWords<Order>});
  require_shape("used", used, {count, group, kUsedSlots, kWords<Used>});
  require_shape("journal", journal, {count, journal.shape(1), kWords<JournalRow>});
  require_length(count, journal_counts);
  if (outage_ts.size()) require_length(rows, outage_ts);
  if (targets.size()) require_length(rows, targets);
  require(rows > 0 && (first == 0 || first == 1) && tick_nanos > 0, "no events, or no tick");
  require(group > 0 && group - 1 <= moves.shape(1), "each member needs a column of moves");

  Job job = {};
  job.ts = ts.data(), job.values = values.data(), job.moves = moves.data();
  job.trade_event = trade_event.data(), job.trade_price_nanos = trade_price_nanos.data();
  job.trade_size = trade_size.data(), job.trade_side = trade_side.data();
  job.targets = targets.size() ? targets.data() : nullptr;
  job.outage_ts = outage_ts.size() ? outage_ts.data() : nullptr;
  job.file = reinterpret_cast<const FileOrder*>(file.data());
  job.terms = reinterpret_cast<const Terms*>(terms.data());
  job.accounts = reinterpret_cast<Account*>(accounts.data());
  job.orders = reinterpret_cast<Order*>(orders.data()), job.used = reinterpret_cast<Used*>(used.data());
  job.journal = reinterpret_cast<JournalRow*>(journal.data()), job.journal_counts = journal_counts.data();
  job.first = first, job.rows = rows, job.trades = trade_event.size(), job.columns = moves.shape(1);
  job.file_orders = file.shape(0), job.count = count, job.members = group - 1, job.slots = slots;
  job.journal_capacity = journal.shape(1), job.keeps_orders = keeps_orders;
  job.offset = offset, job.tick_nanos = tick_nanos, job.next_segment_ts = next_segment_ts;
  for (size_t i = 0; i < count * group; ++i) {
    require(!job.accounts[i].in_segment || first == 1, "the last event is missing");
    check_account(job, job.terms[i / group], job.accounts[i], job.orders + i * slots, job.used + i * kUsedSlots);
  }
  for (int64_t i = 0; i < job.file_orders; ++i) require(absolute(job.file[i].side) == 1, "an order has no side");

  nb::gil_scoped_release release;
  leadline::for_each_lane(count, threads,
                          [&](int64_t index) { (is_bars ? run_one<Bar, Number> : run_one<Book, Number>)(job, index); });
}

template <typename Number>
void bind_simulate(nb::module_& module) {
  module.def("simulate", &simulate<Number>, "ts"_a, "values"_a.noconvert(), "trade_event"_a, "trade_price_nanos"_a,
             "trade_size"_a, "trade_side"_a, "moves"_a, "targets"_a, "outage_ts"_a, "file"_a, "terms"_a,
             "accounts"_a.noconvert(), "orders"_a.noconvert(), "used"_a.noconvert(), "journal"_a.noconvert(),
             "journal_counts"_a.noconvert(), "first"_a, "keeps_orders"_a, "offset"_a, "tick_nanos"_a,
             "next_segment_ts"_a, "threads"_a);
}

}  // namespace

void bind_sim(nb::module_& module) {
  bind_simulate<int32_t>(module);
  bind_simulate<int64_t>(module);
  module.attr("STRATEGY_SLOTS") = kStrategySlots;
  module.attr("USED_SLOTS") = kUsedSlots;
  module.def("simulator_types", [] {
    return nb::make_tuple(fields_of<Terms>(), fields_of<Account>(), fields_of<Order>(), fields_of<Used>(),
                          fields_of<FileOrder>(), fields_of<JournalRow>(), fields_of<Job>());
  });
}

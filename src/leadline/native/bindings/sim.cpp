// Bindings for the simulator. Its structures cross the boundary as rows of eight-byte words.
#include "sim/simulator.hpp"
#include "sim_checks.hpp"
#include "sim_layout.hpp"
#include "simd.hpp"

using namespace leadline::sim;

namespace {

template <template <typename> class View, typename Number>
__attribute__((flatten)) void run_one(const SimBatch batch, int64_t index) {
  const int64_t slot = index * (1 + batch.members);
  const AccountParams params = batch.params[index];
  Account account = batch.accounts[slot];
  run_account<View, Number>(batch, index, params, account, batch.orders + slot * batch.slots);
  batch.accounts[slot] = account;
}

template <typename Number>
void simulate(In<int64_t, 1> ts, In<Number, 2> values, In<int64_t, 1> trade_event, In<int64_t, 1> trade_price_nanos,
              In<int64_t, 1> trade_size, In<int8_t, 1> trade_side, In<float, 2> moves, In<int64_t, 1> targets,
              In<int64_t, 1> outage_ts, In<int64_t, 2> file, In<int64_t, 2> params, Out<int64_t, 3> accounts,
              Out<int64_t, 4> orders, Out<int64_t, 4> consumed, Out<int64_t, 3> journal, Out<int64_t, 1> journal_counts,
              int64_t first, bool records_orders, int64_t offset, int64_t tick_nanos, int64_t next_segment_ts,
              int64_t threads) {
  const size_t rows = ts.size(), count = params.shape(0), group = accounts.shape(1), slots = orders.shape(2);
  const bool is_bars = values.shape(1) == Bar<Number>::kWidth;
  require_shape("values", values, {rows, size_t(is_bars ? Bar<Number>::kWidth : Book<Number>::kWidth)});
  require_length(trade_event.size(), trade_price_nanos, trade_size, trade_side);
  require_shape("moves", moves, {rows});
  require_shape("file", file, {file.shape(0), kWords<FileOrder>});
  require_shape("params", params, {count, kWords<AccountParams>});
  require_shape("accounts", accounts, {count, group, kWords<Account>});
  require_shape("orders", orders, {count, group, slots, kWords<Order>});
  require_shape("consumed", consumed, {count, group, kConsumedSlots, kWords<ConsumedLiquidity>});
  require_shape("journal", journal, {count, journal.shape(1), kWords<JournalRow>});
  require_length(count, journal_counts);
  if (outage_ts.size()) require_length(rows, outage_ts);
  if (targets.size()) require_length(rows, targets);
  require(rows > 0 && (first == 0 || first == 1) && tick_nanos > 0, "no events, or no tick");
  require(group > 0 && group - 1 <= moves.shape(1), "each member needs a column of moves");

  SimBatch batch = {};
  batch.ts = ts.data(), batch.values = values.data(), batch.moves = moves.data();
  batch.trade_event = trade_event.data(), batch.trade_price_nanos = trade_price_nanos.data();
  batch.trade_size = trade_size.data(), batch.trade_side = trade_side.data();
  batch.targets = targets.size() ? targets.data() : nullptr;
  batch.outage_ts = outage_ts.size() ? outage_ts.data() : nullptr;
  batch.file = reinterpret_cast<const FileOrder*>(file.data());
  batch.params = reinterpret_cast<const AccountParams*>(params.data());
  batch.accounts = reinterpret_cast<Account*>(accounts.data());
  batch.orders = reinterpret_cast<Order*>(orders.data()),
  batch.consumed = reinterpret_cast<ConsumedLiquidity*>(consumed.data());
  batch.journal = reinterpret_cast<JournalRow*>(journal.data()), batch.journal_counts = journal_counts.data();
  batch.first = first, batch.rows = rows, batch.trades = trade_event.size(), batch.columns = moves.shape(1);
  batch.file_orders = file.shape(0), batch.count = count, batch.members = group - 1, batch.slots = slots;
  batch.journal_capacity = journal.shape(1), batch.records_orders = records_orders;
  batch.offset = offset, batch.tick_nanos = tick_nanos, batch.next_segment_ts = next_segment_ts;
  for (size_t i = 0; i < count * group; ++i) {
    require(!batch.accounts[i].in_segment || first == 1, "the last event is missing");
    check_account(batch, batch.params[i / group], batch.accounts[i], batch.orders + i * slots,
                  batch.consumed + i * kConsumedSlots);
  }
  for (int64_t i = 0; i < batch.file_orders; ++i) require(absolute(batch.file[i].side) == 1, "an order has no side");

  nb::gil_scoped_release release;
  leadline::parallel_for(
      count, threads, [&](int64_t index) { (is_bars ? run_one<Bar, Number> : run_one<Book, Number>)(batch, index); });
}

template <typename Number>
void bind_simulate(nb::module_& module) {
  module.def("simulate", &simulate<Number>, "ts"_a, "values"_a.noconvert(), "trade_event"_a, "trade_price_nanos"_a,
             "trade_size"_a, "trade_side"_a, "moves"_a, "targets"_a, "outage_ts"_a, "file"_a, "params"_a,
             "accounts"_a.noconvert(), "orders"_a.noconvert(), "consumed"_a.noconvert(), "journal"_a.noconvert(),
             "journal_counts"_a.noconvert(), "first"_a, "records_orders"_a, "offset"_a, "tick_nanos"_a,
             "next_segment_ts"_a, "threads"_a);
}

}  // namespace

void bind_sim(nb::module_& module) {
  bind_simulate<int32_t>(module);
  bind_simulate<int64_t>(module);
  module.attr("STRATEGY_SLOTS") = kStrategySlots;
  module.attr("CONSUMED_SLOTS") = kConsumedSlots;
  module.def("simulator_types", [] {
    return nb::make_tuple(fields_of<AccountParams>(), fields_of<Account>(), fields_of<Order>(),
                          fields_of<ConsumedLiquidity>(), fields_of<FileOrder>(), fields_of<JournalRow>(),
                          fields_of<SimBatch>());
  });
}

// The GPU's entry point: a thread for each account.
//
// The caller defines VIEW (Book or Bar) and NUMBER. HAS_TABLE and HAS_MEMBERS let the compiler drop what goes unused,
// as does ONLY_STRATEGY, for a wide sweep: it is -1, or the one strategy of accounts that keep no journal.

// Loops here run two or three times. Unrolled, they triple the code, and cost a quarter of the speed on an H100.
#define for _Pragma("unroll 1") for
#include "simulator.hpp"

using namespace leadline::sim;

// A thread's own memory is interleaved with its neighbours', so copies of the state are read in whole lines.
// The bound allows 255 registers, which on an H100 is a fifth faster than twice the threads with 128.
extern "C" __global__ void __launch_bounds__(64, 4) simulate(const SimBatch* shared) {
  SimBatch batch = *shared;
  if (!HAS_TABLE) batch.table_rows = 0, batch.slots = kStrategySlots, batch.parked_slots = 0;
  if (!HAS_MEMBERS) batch.members = 0;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, slot = index * (1 + batch.members);
  if (index >= batch.count) return;
  AccountParams params = batch.params[index];
  if (ONLY_STRATEGY >= 0) params.strategy = ONLY_STRATEGY, batch.journal_capacity = 0, batch.records_orders = 0;
  Account account = batch.accounts[slot];
  Order* const stored = batch.orders + slot * (batch.slots + 2 * batch.parked_slots);
#if HAS_TABLE
  run_account<VIEW, NUMBER>(batch, index, params, account, stored);
#else
  Order orders[kStrategySlots];
  for (int64_t i = 0; i < account.working; ++i) orders[i] = stored[i];
  run_account<VIEW, NUMBER>(batch, index, params, account, orders);
  for (int64_t i = 0; i < account.working; ++i) stored[i] = orders[i];
#endif
  batch.accounts[slot] = account;
}

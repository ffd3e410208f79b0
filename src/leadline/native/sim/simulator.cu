// The GPU's entry point: a thread for each account.
//
// The caller defines VIEW (Book or Bar) and NUMBER. HAS_TABLE and HAS_MEMBERS let the compiler drop what goes unused,
// as does ONLY_STRATEGY, for a wide sweep: it is -1, or the one strategy of accounts that keep no journal. A kernel
// that is linked with a user's function also gets USER_SLOTS, USER_ORDERS, READS_QUEUE, PARAM_WORDS and STATE_WORDS.
// IS_PLAIN says that no account has an inverse contract or a probabilistic queue, which gains a tenth on an H200.

// Loops here run two or three times. Unrolled, they triple the code, and cost a quarter of the speed on an H100.
#define for _Pragma("unroll 1") for
// A call that the linker leaves keeps the account in memory, and every unused rule in the kernel.
#define inline inline __attribute__((always_inline))
#include "simulator.hpp"
#undef inline
#undef for

using namespace leadline::sim;

template <typename T>
void copy(T* to, const T* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

#ifdef USER_SLOTS
constexpr int kLocalOrders = USER_ORDERS;
constexpr bool kStateIsLocal = STATE_WORDS <= 64;  // the driver reserves a thread's own memory for a full card
#else
constexpr int kLocalOrders = ONLY_STRATEGY == kMaker ? maker_slots(kMaxLevels) : kStrategySlots;
#endif

// A thread's own memory is interleaved with its neighbours', so copies of the state are read in whole lines.
// The bound allows 255 registers, which on an H100 is a fifth faster than twice the threads with 128.
extern "C" __global__ void __launch_bounds__(64, 4) simulate(const SimBatch* shared) {
  SimBatch batch = *shared;
  if (!HAS_TABLE) batch.table_rows = 0, batch.parked_slots = 0;
  if (!HAS_TABLE && ONLY_STRATEGY != kMaker) batch.slots = kLocalOrders;
  if (!HAS_MEMBERS) batch.members = 0;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, slot = index * (1 + batch.members);
  if (index >= batch.count) return;
  AccountParams params = batch.params[index];
  if (ONLY_STRATEGY >= 0) params.strategy = ONLY_STRATEGY, batch.journal_capacity = 0, batch.records_orders = 0;
#ifdef IS_PLAIN
  params.inverse = params.probabilistic = false;
#endif
  Account account = batch.accounts[slot];
  Performance performance = batch.performance[index];

#ifdef USER_SLOTS
  params.strategy = kUser;
  UserLayout layout = *batch.layout;
  layout.slots = USER_SLOTS, layout.reads_queue = READS_QUEUE;
  const UserContext kept = user_context(batch, index, nullptr, nullptr);
  UserAccount user_account = *kept.account;
  OrderSlot slots[USER_SLOTS];
  TakerOrder takers[kMaxTakers];
  int64_t user_params[PARAM_WORDS], state[kStateIsLocal ? STATE_WORDS : 1];
  copy(slots, kept.slots, USER_SLOTS), copy(user_params, kept.params, PARAM_WORDS);
  if (kStateIsLocal) copy(state, kept.state, STATE_WORDS);
  const UserContext user = {&layout, &user_account, slots, takers, user_params, kStateIsLocal ? state : kept.state};
#else
  const UserContext user = {};
#endif

  Order* const stored = batch.orders + slot * (batch.slots + 2 * batch.parked_slots);
  Order local[HAS_TABLE ? 1 : kLocalOrders];
  if (!HAS_TABLE) copy(local, stored, account.working);
  ConsumedLiquidity consumed[kConsumedSlots];
  copy(consumed, batch.consumed + slot * kConsumedSlots, account.consumed_levels);
  run_account<VIEW, NUMBER>(batch, index, params, account, HAS_TABLE ? stored : local, consumed, &performance, user);
  if (!HAS_TABLE) copy(stored, local, account.working);
  copy(batch.consumed + slot * kConsumedSlots, consumed, account.consumed_levels);
  batch.accounts[slot] = account, batch.performance[index] = performance;

#ifdef USER_SLOTS
  *kept.account = user_account;
  copy(kept.slots, slots, USER_SLOTS);
  if (kStateIsLocal) copy(kept.state, state, STATE_WORDS);
#endif
}

// The GPU's entry point of the agents' environment: a thread for each env. The caller defines VIEW and NUMBER.

// See simulator.cu.
#define for _Pragma("unroll 1") for
#include "environment.hpp"

using namespace leadline::sim;

extern "C" __global__ void __launch_bounds__(64, 4) step_envs(const SimBatch* shared, const EnvBatch* shared_envs) {
  SimBatch batch = *shared;
  batch.table_rows = 0;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= batch.count) return;
  const EnvBatch envs = *shared_envs;
  Account account = batch.accounts[index];
  EnvState env = envs.states[index];
  step_env<VIEW, NUMBER>(batch, envs, index, account, env);
  batch.accounts[index] = account, envs.states[index] = env;
}

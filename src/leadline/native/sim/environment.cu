// The GPU's entry point of the agents' environment: a thread a lane. The caller defines VIEW and NUMBER.

// See simulator.cu.
#define for _Pragma("unroll 1") for
#include "environment.hpp"

using namespace leadline::sim;

extern "C" __global__ void __launch_bounds__(64, 4) step_lanes(const Job* given, const Arena* beside) {
  Job job = *given;
  job.file_orders = 0;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= job.count) return;
  const Arena arena = *beside;
  Account account = job.accounts[index];
  Lane lane = arena.lanes[index];
  step_lane<VIEW, NUMBER>(job, arena, index, account, lane);
  job.accounts[index] = account, arena.lanes[index] = lane;
}

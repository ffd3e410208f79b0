// The CfC's states in float32, for forecasts: a block a lane, with the matrix in its threads' registers.
//
// Two neighbouring threads share a channel. The state alternates between two buffers, so a step needs one barrier.
constexpr int kWidest = 128, kHalf = kWidest / 2, kAhead = 8;

extern "C" __global__ void __launch_bounds__(2 * kWidest)
    cfc_states(const float* __restrict__ drive, const float* __restrict__ transposed, const float* __restrict__ rates,
               const bool* __restrict__ reset, const float* __restrict__ initial, float* __restrict__ states,
               long long steps, long long width) {
  __shared__ __align__(16) float shared[2][kWidest];
  const int channel = threadIdx.x / 2, half = threadIdx.x % 2;
  const bool exists = channel < width;
  const long long first = blockIdx.x * steps;

  float row[kHalf];  // the halves take turns at groups of four, so that they read different banks
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const int source = i / 4 * 8 + half * 4 + i % 4;
    row[i] = exists && source < width ? transposed[source * width + channel] : 0;
  }
  const float rate = exists ? rates[channel] : 0;
  float state = exists ? initial[blockIdx.x * width + channel] : 0, pushes[kAhead];
  bool clears[kAhead];
  const auto fetch = [&](int slot, long long step) {
    pushes[slot] = exists && step < steps ? drive[(first + step) * width + channel] : 0;
    clears[slot] = step < steps && reset[first + step];
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) fetch(slot, slot);

  for (long long start = 0; start < steps; start += kAhead) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      const long long step = start + slot;
      if (step >= steps) return;
      const float before = clears[slot] ? 0 : state, push = pushes[slot];
      if (!half) shared[slot % 2][channel] = before;
      fetch(slot, step + kAhead);
      __syncthreads();
      float4 sums = {0, 0, 0, 0};
#pragma unroll
      for (int i = 0; i < kHalf; i += 4) {
        const float4 own = *reinterpret_cast<const float4*>(&shared[slot % 2][2 * i + half * 4]);
        sums.x += row[i] * own.x, sums.y += row[i + 1] * own.y;
        sums.z += row[i + 2] * own.z, sums.w += row[i + 3] * own.w;
      }
      const float sum = (sums.x + sums.y) + (sums.z + sums.w);
      const float target = tanhf(push + (sum + __shfl_xor_sync(0xffffffff, sum, 1)));
      state = exists ? before + rate * (target - before) : 0;
      if (exists && !half) states[(first + step) * width + channel] = state;
    }
  }
}

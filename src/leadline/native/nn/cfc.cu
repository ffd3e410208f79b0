// The CfC's states in float32, for inference. A block takes one sequence, with the matrix in its threads' registers.
//
// Eight threads share four channels, each with an eighth of the inputs: shared memory is the bottleneck, and so a
// value that is read from it serves four products. Two neighbours then end up with each channel.
constexpr int kMaxWidth = 128, kPrefetch = 8;
constexpr unsigned kFullMask = 0xffffffff;

// Each thread of a pair adds up one of the two values.
inline float split_sum(float first, float second, int distance) {
  const bool is_second = threadIdx.x & distance;
  return (is_second ? second : first) + __shfl_xor_sync(kFullMask, is_second ? first : second, distance);
}

extern "C" __global__ void __launch_bounds__(2 * kMaxWidth)
    cfc_states(const float* __restrict__ drive, const float* __restrict__ transposed, const float* __restrict__ rates,
               const unsigned char* __restrict__ reset, const float* __restrict__ initial, float* __restrict__ states,
               long long seq_len, long long width) {
  __shared__ __align__(16) float shared[2][kMaxWidth];  // they alternate, so a step needs one barrier
  const int channel = threadIdx.x / 2, part = threadIdx.x % 8;
  const bool exists = channel < width, writes = threadIdx.x % 2 == 0;

  float matrix[4][16];
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const int output = channel / 4 * 4 + i / 16, input = i % 16 / 4 * 32 + part * 4 + i % 4;
    matrix[i / 16][i % 16] = output < width && input < width ? transposed[input * width + output] : 0;
  }
  const float rate = exists ? rates[channel] : 0;
  float state = exists ? initial[blockIdx.x * width + channel] : 0, drives[kPrefetch];
  int resets[kPrefetch];
  const long long first = blockIdx.x * seq_len * width + (exists ? channel : 0);
  drive += first, states += first, reset += blockIdx.x * seq_len;
  long long unfetched = seq_len;
  const auto fetch = [&](int slot) {
    if (unfetched-- > 0) drives[slot] = *drive, resets[slot] = *reset++, drive += width;
  };
#pragma unroll
  for (int slot = 0; slot < kPrefetch; ++slot) fetch(slot);

  while (true) {
#pragma unroll
    for (int slot = 0; slot < kPrefetch; ++slot) {
      if (seq_len-- == 0) return;
      const float h_prev = resets[slot] ? 0 : state, drive_t = drives[slot];
      if (writes) shared[slot % 2][channel] = h_prev;
      fetch(slot);
      __syncthreads();
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const float4 h = *reinterpret_cast<const float4*>(&shared[slot % 2][8 * i + part * 4]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float* row = matrix[j] + i;
          sums[j] = sums[j] + row[0] * h.x + row[1] * h.y + row[2] * h.z + row[3] * h.w;
        }
      }
      const float half = split_sum(split_sum(sums[0], sums[2], 4), split_sum(sums[1], sums[3], 4), 2);
      const float target = tanhf(drive_t + (half + __shfl_xor_sync(kFullMask, half, 1)));
      state = exists ? h_prev + rate * (target - h_prev) : 0;
      if (exists && writes) *states = state;
      states += width;
    }
  }
}

// Adds `splits` fp32 arrays of `count` elements, in a fixed order. A block has `teams` of `team_size` threads, which
// share out the splits. Also needs kVector and kThreads.

KERNEL(kThreads)(const float* __restrict__ splits, T* __restrict__ total, const Sizes sizes) {
  const Index team_size = sizes.team_size.value;
  __shared__ Pack<float, kVector> team_sums[kThreads];
  const Index team = Index(threadIdx.x) / sizes.team_size;
  const Index first = (blockIdx.x * team_size + Index(threadIdx.x) % sizes.team_size) * kVector;

  Pack<float, kVector> sum{};
  UNROLL_BY(4) for (Index split = team; split < sizes.splits; split += sizes.teams) {
    const auto values = fetch<kVector>(splits, split * sizes.count + first, first < sizes.count);
    UNROLL for (int i = 0; i < kVector; ++i) sum.v[i] += values[i];
  }
  team_sums[threadIdx.x] = sum;
  __syncthreads();
  if (team != 0 || first >= sizes.count) return;

  for (int other = 1; other < sizes.teams; ++other) {
    const Pack<float, kVector> values = team_sums[other * team_size + threadIdx.x];
    UNROLL for (int i = 0; i < kVector; ++i) sum.v[i] += values.v[i];
  }
  write<kVector>(total + first, sum.v);
}

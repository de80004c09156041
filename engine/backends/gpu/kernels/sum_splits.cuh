// Adds kSplits fp32 arrays of kCount elements, in a fixed order. A block has kTeams teams, which share out the splits.
// Also needs kVector and kThreads.

KERNEL(kThreads)(const float* __restrict__ splits, T* __restrict__ total) {
  constexpr int kTeamSize = kThreads / kTeams;
  __shared__ Pack<float, kVector> team_sums[kThreads];
  const int team = threadIdx.x / kTeamSize;
  const Index first = (blockIdx.x * kTeamSize + threadIdx.x % kTeamSize) * kVector;

  Pack<float, kVector> sum{};
  UNROLL_BY(4) for (int split = team; split < kSplits; split += kTeams) {
    const auto values = fetch<kVector>(splits, split * kCount + first, first < kCount);
    UNROLL for (int i = 0; i < kVector; ++i) sum.v[i] += values[i];
  }
  team_sums[threadIdx.x] = sum;
  __syncthreads();
  if (team != 0 || first >= kCount) return;

  for (int other = 1; other < kTeams; ++other) {
    const Pack<float, kVector> values = team_sums[other * kTeamSize + threadIdx.x];
    UNROLL for (int i = 0; i < kVector; ++i) sum.v[i] += values.v[i];
  }
  write<kVector>(total + first, sum.v);
}

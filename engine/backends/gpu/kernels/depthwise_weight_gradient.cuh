// The weight gradient of a depthwise convolution. See strips.cuh; also needs kThreads, kSplits and Sum.
// A block takes one plane of the kernel and one split of the strips, and each split writes a result of its own. A team
// has a thread for each kernel row and vector of channels, so its threads find each other's loads in the cache.

KERNEL(kThreads)(const T* __restrict__ x, const T* __restrict__ dy, Sum* __restrict__ result) {
  Index block = blockIdx.x;
  const Index first_channel = take_digit(block, kChannelBlocks) * kBlockChannels;
  const Index plane = take_digit(block, Taps::kZ);
  const Index split = block;

  constexpr int kTeamSize = kPacks * Taps::kY;
  constexpr int kTeams = kThreads / kTeamSize;
  const int team = threadIdx.x / kTeamSize;
  const Index channel = first_channel + threadIdx.x % kPacks * kVector;
  const Point tap_row{plane, Index(threadIdx.x / kPacks % Taps::kY), 0};

  float sums[Taps::kX][kVector] = {};
  if (team < kTeams && channel < kChannels) {
    UNROLL_BY(1) for (Index number = split * kTeams + team; number < kStripCount; number += kSplits * kTeams) {
      const Strip strip(number);
      Channels factors[kStrip];
      UNROLL for (int pixel = 0; pixel < kStrip; ++pixel) {
        factors[pixel] = fetch<kVector>(dy, strip.offset(pixel) + channel, strip.has(pixel));
      }
      for_each_meeting(x + channel, strip, tap_row, [&](int pixel, int tap, Channels values) {
        UNROLL for (int i = 0; i < kVector; ++i) sums[tap][i] = fmaf(values[i], factors[pixel][i], sums[tap][i]);
      });
    }
  }

  // Adds up the teams, a column of taps at a time. Each team's sums lie as [kernel row][channel].
  constexpr int kTeamSums = kTeamSize * kVector;
  __shared__ float exchange[kThreads * kVector];
  UNROLL for (int tap = 0; tap < Taps::kX; ++tap) {
    __syncthreads();
    UNROLL for (int i = 0; i < kVector; ++i) exchange[threadIdx.x * kVector + i] = sums[tap][i];
    __syncthreads();
    UNROLL_BY(1) for (int i = threadIdx.x; i < kTeamSums; i += kThreads) {
      float total = 0;
      UNROLL_BY(4) for (int other = 0; other < kTeams; ++other) total += exchange[other * kTeamSums + i];
      const Index owner = first_channel + i % kBlockChannels;
      const Index offset = Taps::number({plane, i / kBlockChannels, tap}, split * kChannels + owner);
      if (owner < kChannels) result[offset] = from_float<Sum>(total);
    }
  }
}

// The weight gradient of a depthwise convolution. See strips.cuh; also needs kThreads, kResidentBlocks and Sum.
// A block takes one plane of the kernel and one split of the strips, and each split writes a result of its own. A team
// has a thread for each kernel row and vector of channels, so its threads find each other's loads in the cache.

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ x, const T* __restrict__ dy, Sum* __restrict__ result,
                                           const Sizes sizes) {
  const Index block_channels = sizes.packs.value * kVector;
  Index block = blockIdx.x;
  const Index first_channel = take_digit(block, sizes.channel_blocks) * block_channels;
  const Index plane = take_digit(block, Taps::kZ);
  const Index split = block;

  Index team = threadIdx.x;
  const Index channel = first_channel + take_digit(team, sizes.packs) * kVector;
  const Point tap_row{plane, take_digit(team, Taps::kY), 0};

  float sums[Taps::kX][kVector] = {};
  if (team < sizes.teams && channel < sizes.channels) {
    UNROLL_BY(1) for (Index number = split * sizes.teams + team; number < sizes.strips; number += sizes.strip_step) {
      const Strip strip(sizes, number);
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
  const Index team_sums = Taps::kY * block_channels;
  __shared__ float exchange[kThreads * kVector];
  UNROLL for (int tap = 0; tap < Taps::kX; ++tap) {
    __syncthreads();
    UNROLL for (int i = 0; i < kVector; ++i) exchange[threadIdx.x * kVector + i] = sums[tap][i];
    __syncthreads();
    UNROLL_BY(1) for (int i = threadIdx.x; i < team_sums; i += kThreads) {
      float total = 0;
      UNROLL_BY(4) for (int other = 0; other < sizes.teams; ++other) total += exchange[other * team_sums + i];
      Index row = i / kVector;
      const Index owner = first_channel + take_digit(row, sizes.packs) * kVector + i % kVector;
      const Index offset = Taps::number({plane, row, tap}, split * sizes.channels + owner);
      if (owner < sizes.channels) result[offset] = from_float<Sum>(total);
    }
  }
}

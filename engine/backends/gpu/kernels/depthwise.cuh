// A depthwise convolution or its input gradient. See strips.cuh; also needs kThreads.

KERNEL(kThreads)(const T* __restrict__ source, const T* __restrict__ weight, T* __restrict__ result,
                 const Sizes sizes) {
  const Index block_channels = sizes.packs.value * kVector;
  Index block = blockIdx.x;
  const Index first_channel = take_digit(block, sizes.channel_blocks) * block_channels;

  // The weight has its taps innermost, and the threads need its channels there.
  __shared__ Pack<T, kVector> weights[Taps::kCount][kMostPacks];
  const int weight_count = minimum(sizes.channels - first_channel, block_channels) * Taps::kCount;
  for (int i = threadIdx.x; i < weight_count; i += kThreads) {
    const int channel = i / Taps::kCount;
    weights[i % Taps::kCount][channel / kVector].v[channel % kVector] = weight[first_channel * Taps::kCount + i];
  }
  __syncthreads();

  const Index pack = Index(threadIdx.x) % sizes.packs;
  const Index team = Index(threadIdx.x) / sizes.packs;
  const Index channel = first_channel + pack * kVector;
  if (team >= sizes.teams || channel >= sizes.channels) return;

  for (Index number = block * sizes.teams + team; number < sizes.strips; number += sizes.strip_step) {
    const Strip strip(sizes, number);
    float sums[kStrip][kVector] = {};
    UNROLL_BY(1) for (int first_tap = 0; first_tap < Taps::kCount; first_tap += Taps::kX) {
      for_each_meeting(source + channel, strip, Taps::at(first_tap), [&](int pixel, int tap, Channels values) {
        const auto factors = fetch<kVector>(weights[first_tap + tap][pack].v, 0);
        UNROLL for (int i = 0; i < kVector; ++i) sums[pixel][i] = fmaf(values[i], factors[i], sums[pixel][i]);
      });
    }
    UNROLL for (int pixel = 0; pixel < kStrip; ++pixel) {
      if (strip.has(pixel)) write<kVector>(result + strip.offset(pixel) + channel, sums[pixel]);
    }
  }
}

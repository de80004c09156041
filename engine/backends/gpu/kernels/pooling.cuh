// Max and average pooling, and their gradients. A thread gathers kVector channels of one pixel of the result.
// Needs the window, kVector, kThreads, kIsMax, kIsGradient, and Readers: how many windows can cover one input pixel.
// Its sizes are the `vectors` of a pixel and the `items` of the result.

// `winners` holds the winning tap of each output. Average pooling has none.
DEVICE void pool(const T* __restrict__ x, T* __restrict__ y, u8* __restrict__ winners, const Sizes& sizes, Index item) {
  Index sample = item;
  const Index channel = take_digit(sample, sizes.vectors) * kVector;
  const Point corner = sizes.output.take(sample) * Stride::point() - Padding::point();

  float result[kVector] = {};
  Pack<u8, kVector> winner{};
  bool seen = false;
  UNROLL_BY(9) for (int tap = 0; tap < Taps::kCount; ++tap) {
    const Point source = corner + Taps::at(tap);
    const bool inside = sizes.input.holds(source);
    const auto values =
        fetch<kVector>(x, sizes.input.number(source, sample) * (sizes.vectors.value * kVector) + channel, inside);
    UNROLL for (int i = 0; i < kVector; ++i) {
      const float value = values[i];
      if constexpr (kIsMax) {
        const bool wins = inside & (!seen | (value > result[i]) | is_nan(value));
        result[i] = wins ? value : result[i];
        winner.v[i] = wins ? tap : winner.v[i];
      } else {
        result[i] = fmaf(value, 1.0f / Taps::kCount, result[i]);
      }
    }
    seen |= inside;
  }
  write<kVector>(y + item * kVector, result);
  if constexpr (kIsMax) reinterpret_cast<Pack<u8, kVector>*>(winners)[item] = winner;
}

DEVICE void pool_gradient(const T* __restrict__ dy, T* __restrict__ dx, const u8* __restrict__ winners,
                          const Sizes& sizes, Index item) {
  Index sample = item;
  const Index channel = take_digit(sample, sizes.vectors) * kVector;
  const Point padded = sizes.input.take(sample) + Padding::point();
  const Point last_reader = padded / Stride::point();

  float sum[kVector] = {};
  UNROLL_BY(9) for (int n = 0; n < Readers::kCount; ++n) {
    const Point reader = last_reader - Readers::at(n);
    const Point tap = padded - reader * Stride::point();
    const bool reads = sizes.output.holds(reader) && Taps::holds(tap);
    const Index offset = sizes.output.number(reader, sample) * (sizes.vectors.value * kVector) + channel;
    const auto values = fetch<kVector>(dy, offset, reads);
    if constexpr (kIsMax) {
      const auto winner = fetch<kVector>(winners, offset, reads);
      UNROLL for (int i = 0; i < kVector; ++i) sum[i] += winner.element(i) == Taps::number(tap) ? values[i] : 0.0f;
    } else {
      UNROLL for (int i = 0; i < kVector; ++i) sum[i] = fmaf(values[i], 1.0f / Taps::kCount, sum[i]);
    }
  }
  write<kVector>(dx + item * kVector, sum);
}

KERNEL(kThreads)(const T* __restrict__ from, T* __restrict__ to, u8* __restrict__ winners, const Sizes sizes) {
  for (Index item = blockIdx.x * kThreads + threadIdx.x; item < sizes.items; item += gridDim.x * kThreads) {
    if constexpr (kIsGradient) {
      pool_gradient(from, to, winners, sizes, item);
    } else {
      pool(from, to, winners, sizes, item);
    }
  }
}

// Fills a view of T, which has four axes, with values from `low` to `high`. Each is a hash of its offset and the seed,
// so threads agree where the view's elements overlap.

KERNEL(256)(T* view, const Sizes sizes) {
  for (Index at = blockIdx.x * Index{256} + threadIdx.x; at < sizes.count; at += gridDim.x * Index{256}) {
    const Index row = at / sizes.extent3;
    const Index offset = at % sizes.extent3 * sizes.stride3 + row % sizes.extent2 * sizes.stride2 +
                         row / sizes.extent2 % sizes.extent1 * sizes.stride1 +
                         row / sizes.extent2 / sizes.extent1 * sizes.stride0;
    u64 bits = (static_cast<u64>(offset + 1) + (static_cast<u64>(sizes.seed) << 48)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
    const float unit = static_cast<float>(static_cast<u32>(bits >> 40)) / 16777216.0f;
    view[offset] = from_float<T>(sizes.low + unit * (sizes.high - sizes.low));
  }
}

// What the depthwise kernels share. A thread works on kVector channels of a strip of kStrip pixels along the width, so
// that it loads each source pixel once for all the taps of a kernel row. A block covers `packs` vectors of channels,
// at most kMostPacks.
//
// Through a tap, the pixel `at` of a strip meets the source pixel (at * Scale + tap * TapScale + Shift) / Divisor, if
// that is whole. This describes both a convolution and its input gradient. Strips start at multiples of the divisor, so
// the holes along the width are known at compile time.
// Also needs the box Taps; the images `source`, `covered` (by the strips) and `starts` (of the strips); and the sizes
// `strips`, `channels` and `channel_blocks`. Each of a block's `teams` takes every `strip_step`-th strip.

using Channels = Fetched<T, kVector>;

struct Strip {
  DEVICE Strip(const Sizes& sizes, Index number)
      : sizes(sizes), start(sizes.starts.take(number) * Point{1, 1, kStrip}), sample(number) {}

  DEVICE bool has(int pixel) const { return start.x + pixel < sizes.covered.x.value; }
  DEVICE Index offset(int pixel) const { return (sizes.covered.number(start, sample) + pixel) * sizes.channels; }

  const Sizes& sizes;
  Point start;
  Index sample;
};

// Calls visit(pixel of the strip, tap along the width, source values) for each pair that meets in one kernel row.
template <typename Visit>
DEVICE void for_each_meeting(const T* __restrict__ source, const Strip& strip, Point tap_row, Visit visit) {
  // The source pixels in reach, relative to the strip's. Those that no tap meets are never loaded.
  constexpr int kTapReach = (Taps::kX - 1) * TapScale::kX;
  constexpr int kFirst = (Shift::kX + (kTapReach < 0 ? kTapReach : 0)) / Divisor::kX;
  constexpr int kLast = (Shift::kX + (kTapReach > 0 ? kTapReach : 0) + (kStrip - 1) * Scale::kX) / Divisor::kX;

  const Sizes& sizes = strip.sizes;
  const Point scaled = strip.start * Scale::point() + tap_row * TapScale::point() + Point{Shift::kZ, Shift::kY, 0};
  const Point origin = scaled / Divisor::point();
  if (scaled.z % Divisor::kZ != 0 || scaled.y % Divisor::kY != 0 || !sizes.source.holds({origin.z, origin.y, 0}))
    return;

  const T* row = source + sizes.source.number(origin, strip.sample) * sizes.channels;
  Channels values[kLast - kFirst + 1];
  UNROLL for (int x = kFirst; x <= kLast; ++x) {
    values[x - kFirst] = fetch<kVector>(row, x * sizes.channels, sizes.source.holds({0, 0, origin.x + x}));
  }
  UNROLL for (int tap = 0; tap < Taps::kX; ++tap) {
    UNROLL for (int pixel = 0; pixel < kStrip; ++pixel) {
      const int x = pixel * Scale::kX + tap * TapScale::kX + Shift::kX;
      if (x % Divisor::kX == 0) visit(pixel, tap, values[x / Divisor::kX - kFirst]);
    }
  }
}

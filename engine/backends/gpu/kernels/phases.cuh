// The matrices of a convolution's input gradient. The input pixels with one remainder by the stride form a phase. Only
// every TapStep-th tap reaches a phase, so each is a dense convolution with a smaller kernel, and no holes are
// multiplied. A part is a phase of a group.
// Needs the window, TapStep and DilationInverse; and the sizes `inputs`, `outputs`, `group_inputs`, `group_outputs` and
// `phase_pixels`, the largest extents that a phase has.

// A phase along one axis. Its first tap is the one with tap * AxisDilation = origin + Pad, modulo AxisStride.
template <Index Kernel, Index AxisStride, Index Pad, Index AxisDilation, Index Step, Index Inverse>
struct AxisPhase {
  DEVICE explicit AxisPhase(Index origin) {
    constexpr Index kCommonFactor = AxisStride / Step;
    Index reduced = origin + Pad;
    const bool is_reached = take_digit(reduced, kCommonFactor) == 0;
    reduced *= Inverse;
    first_tap = take_digit(reduced, Step);
    taps = is_reached ? (Kernel - first_tap + Step - 1) / Step : 0;
    first_reader = (origin + Pad - first_tap * AxisDilation) / AxisStride;
  }

  // Removes this axis from the number of one of the phase's taps, and gives that tap's distance from the first.
  // A phase with any taps has the most or one fewer, so the divisor is one of two constants.
  DEVICE Index take_distance(Index& number) const {
    constexpr Index kMost = (Kernel + Step - 1) / Step;
    if constexpr (kMost > 1 && Kernel % Step != 0) {
      if (taps < kMost) return take_digit(number, kMost - 1) * Step;
    }
    return take_digit(number, kMost) * Step;
  }

  Index first_tap;
  Index taps;
  Index first_reader;  // The output that reads the phase's first pixel through its first tap.
};

struct Phase {
  DEVICE Phase(Index part) : origin(Stride::take(part)), group(part), z(origin.z), y(origin.y), x(origin.x) {}

  DEVICE Index depth(const Sizes& sizes) const { return z.taps * y.taps * x.taps * sizes.group_outputs.value; }

  // How far the phase's tap of this number is from its first, in taps of the whole kernel.
  DEVICE Point tap_distance(Index number) const {
    const Index along_x = x.take_distance(number);
    const Index along_y = y.take_distance(number);
    return {z.take_distance(number), along_y, along_x};
  }

  Point origin;
  Index group;
  AxisPhase<Taps::kZ, Stride::kZ, Padding::kZ, Dilation::kZ, TapStep::kZ, DilationInverse::kZ> z;
  AxisPhase<Taps::kY, Stride::kY, Padding::kY, Dilation::kY, TapStep::kY, DilationInverse::kY> y;
  AxisPhase<Taps::kX, Stride::kX, Padding::kX, Dilation::kX, TapStep::kX, DilationInverse::kX> x;
};

// dy: a row for each pixel of the phase, and a column for each of its taps and output channels.
struct PhaseReaders {
  DEVICE Place row(Index pixel) const {
    const Point reader =
        sizes.phase_pixels.take(pixel) + Point{phase.z.first_reader, phase.y.first_reader, phase.x.first_reader};
    return {sizes.output.number(reader, pixel) * sizes.outputs + phase.group * sizes.group_outputs.value, reader};
  }

  DEVICE Place column(Index tap) const {
    const Index channel = take_digit(tap, sizes.group_outputs);
    const Point back = Point{} - phase.tap_distance(tap) * Dilation::point() / Stride::point();
    return {sizes.output.number(back) * sizes.outputs + channel, back};
  }

  DEVICE bool holds(Place place) const { return sizes.output.holds(place.pixel); }

  const Sizes& sizes;
  Phase phase;
};

// The weight: a row for each of the phase's taps and output channels, and a column for each input channel.
struct PhaseWeights {
  DEVICE Place row(Index tap) const {
    const Index output = phase.group * sizes.group_outputs.value + take_digit(tap, sizes.group_outputs);
    const Point first{phase.z.first_tap, phase.y.first_tap, phase.x.first_tap};
    return {Taps::number(first + phase.tap_distance(tap), output) * sizes.group_inputs.value, {}};
  }

  DEVICE Place column(Index channel) const { return {channel, {}}; }
  DEVICE bool holds(Place) const { return true; }

  const Sizes& sizes;
  Phase phase;
};

// dx: a row for each pixel of the phase, and a column for each input channel.
struct PhaseInputs {
  DEVICE Place row(Index pixel) const {
    const Point at = sizes.phase_pixels.take(pixel) * Stride::point() + phase.origin;
    return {sizes.input.number(at, pixel) * sizes.inputs + phase.group * sizes.group_inputs.value, at};
  }

  DEVICE Place column(Index channel) const { return {channel, {}}; }
  DEVICE bool holds(Place place) const { return sizes.input.holds(place.pixel); }

  const Sizes& sizes;
  Phase phase;
};

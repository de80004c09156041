// The matrices of a convolution's input gradient. The input pixels with one remainder by the stride form a phase. Only
// every TapStep-th tap reaches a phase, so each is a dense convolution with a smaller kernel, and no holes are
// multiplied. A part is a phase of a group.
// Needs the window's boxes, kInputs, kOutputs, kGroupInputs, kGroupOutputs, TapStep, and the largest extents that a
// phase has: PhasePixels and PhaseTaps.

// A phase along one axis.
struct AxisPhase {
  DEVICE AxisPhase(Index padded_origin, Index kernel, Index stride, Index dilation, Index tap_step) {
    while (first_tap < tap_step && (padded_origin - first_tap * dilation) % stride != 0) ++first_tap;
    taps = first_tap < tap_step ? (kernel - first_tap + tap_step - 1) / tap_step : 0;
    first_reader = (padded_origin - first_tap * dilation) / stride;
  }

  // Removes this axis from the number of one of the phase's taps. A phase with any taps has the most or one fewer, so
  // the divisor is one of two constants.
  template <Index Most>
  DEVICE Index take_tap(Index& number) const {
    return Most == 1 || taps == Most ? take_digit(number, Most) : take_digit(number, Most > 1 ? Most - 1 : 1);
  }

  Index first_tap = 0;
  Index taps;
  Index first_reader;  // The output that reads the phase's first pixel through its first tap.
};

struct Phase {
  DEVICE Phase(Index part)
      : origin(Stride::take(part)),
        group(part),
        z(origin.z + Padding::kZ, Taps::kZ, Stride::kZ, Dilation::kZ, TapStep::kZ),
        y(origin.y + Padding::kY, Taps::kY, Stride::kY, Dilation::kY, TapStep::kY),
        x(origin.x + Padding::kX, Taps::kX, Stride::kX, Dilation::kX, TapStep::kX) {}

  DEVICE Index depth() const { return z.taps * y.taps * x.taps * kGroupOutputs; }

  // How far the phase's tap of this number is from its first, in taps of the whole kernel.
  DEVICE Point tap_distance(Index number) const {
    const Index along_x = x.take_tap<PhaseTaps::kX>(number);
    const Index along_y = y.take_tap<PhaseTaps::kY>(number);
    return Point{z.take_tap<PhaseTaps::kZ>(number), along_y, along_x} * TapStep::point();
  }

  Point origin;
  Index group;
  AxisPhase z, y, x;
};

// dy: a row for each pixel of the phase, and a column for each of its taps and output channels.
struct PhaseReaders {
  DEVICE Place row(Index pixel) const {
    const Point reader = PhasePixels::take(pixel) + Point{phase.z.first_reader, phase.y.first_reader, phase.x.first_reader};
    return {Output::number(reader, pixel) * kOutputs + phase.group * kGroupOutputs, reader};
  }

  DEVICE Place column(Index tap) const {
    const Index channel = take_digit(tap, kGroupOutputs);
    const Point back = Point{} - phase.tap_distance(tap) * Dilation::point() / Stride::point();
    return {Output::number(back) * kOutputs + channel, back};
  }

  DEVICE bool holds(Place place) const { return Output::holds(place.pixel); }

  Phase phase;
};

// The weight: a row for each of the phase's taps and output channels, and a column for each input channel.
struct PhaseWeights {
  DEVICE Place row(Index tap) const {
    const Index output = phase.group * kGroupOutputs + take_digit(tap, kGroupOutputs);
    const Point first{phase.z.first_tap, phase.y.first_tap, phase.x.first_tap};
    return {Taps::number(first + phase.tap_distance(tap), output) * kGroupInputs, {}};
  }

  DEVICE Place column(Index channel) const { return {channel, {}}; }
  DEVICE bool holds(Place) const { return true; }

  Phase phase;
};

// dx: a row for each pixel of the phase, and a column for each input channel.
struct PhaseInputs {
  DEVICE Place row(Index pixel) const {
    const Point at = PhasePixels::take(pixel) * Stride::point() + phase.origin;
    return {Input::number(at, pixel) * kInputs + phase.group * kGroupInputs, at};
  }

  DEVICE Place column(Index channel) const { return {channel, {}}; }
  DEVICE bool holds(Place place) const { return Input::holds(place.pixel); }

  Phase phase;
};

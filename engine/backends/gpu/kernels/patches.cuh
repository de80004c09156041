// The input of a convolution as a matrix: a row for each output pixel, and a column for each tap and channel.
// A part is a group. Needs the window's boxes, kInputs (all channels) and kGroupInputs.

struct Patches {
  DEVICE Place row(Index pixel) const {
    const Point corner = Output::take(pixel) * Stride::point() - Padding::point();
    return {Input::number(corner, pixel) * kInputs + group * kGroupInputs, corner};
  }

  DEVICE Place column(Index tap) const {
    const Index channel = take_digit(tap, kGroupInputs);
    const Point reach = Taps::at(tap) * Dilation::point();
    return {Input::number(reach) * kInputs + channel, reach};
  }

  DEVICE bool holds(Place place) const {
    return Padding::kZ + Padding::kY + Padding::kX == 0 || Input::holds(place.pixel);
  }

  Index group;
};

// The input of a convolution as a matrix: a row for each output pixel, and a column for each tap and channel.
// A part is a group. Needs the window, and the sizes `inputs` (all channels) and `group_inputs`.

struct Patches {
  DEVICE Place row(Index pixel) const {
    const Point corner = sizes.output.take(pixel) * Stride::point() - Padding::point();
    return {sizes.input.number(corner, pixel) * sizes.inputs + group * sizes.group_inputs.value, corner};
  }

  DEVICE Place column(Index tap) const {
    const Index channel = take_digit(tap, sizes.group_inputs);
    const Point reach = Taps::at(tap) * Dilation::point();
    return {sizes.input.number(reach) * sizes.inputs + channel, reach};
  }

  DEVICE bool holds(Place place) const {
    return Padding::kZ + Padding::kY + Padding::kX == 0 || sizes.input.holds(place.pixel);
  }

  const Sizes& sizes;
  Index group;
};

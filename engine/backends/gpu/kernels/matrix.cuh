// The matrices that gemm.cuh multiplies are views of tensors. A matrix is made from the Sizes and its part,
// which is one of the independent products in a launch, and has:
//   Place row(Index), Place column(Index)  each one's share of an element's place, so that either can be kept;
//   bool holds(Place)                      whether the element exists; if not, it reads as zero and is not written.
// Vector accesses run along a row.

struct Place {
  Index offset;
  Point pixel;  // For matrices that have to check a border.
};

DEVICE Place operator+(Place a, Place b) { return {a.offset + b.offset, a.pixel + b.pixel}; }

// `Strides` points to a member of Sizes.
template <auto Strides, bool IsContiguous>
struct Strided {
  DEVICE Place row(Index i) const { return {part * (sizes.*Strides).part + i * (sizes.*Strides).row, {}}; }
  DEVICE Place column(Index j) const { return {IsContiguous ? j : j * (sizes.*Strides).column, {}}; }
  DEVICE bool holds(Place) const { return true; }

  const Sizes& sizes;
  Index part;
};

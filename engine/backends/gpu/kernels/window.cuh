// Coordinates in three axes. Layers of fewer axes have leading extents of 1, which the compiler folds away.

struct Point {
  Index z, y, x;
};

DEVICE Point operator+(Point a, Point b) { return {a.z + b.z, a.y + b.y, a.x + b.x}; }
DEVICE Point operator-(Point a, Point b) { return {a.z - b.z, a.y - b.y, a.x - b.x}; }
DEVICE Point operator*(Point a, Point b) { return {a.z * b.z, a.y * b.y, a.x * b.x}; }
DEVICE Point operator/(Point a, Point b) { return {a.z / b.z, a.y / b.y, a.x / b.x}; }

// A constant for each axis: the extents of a kernel, or a stride, padding or dilation.
template <Index Z, Index Y, Index X>
struct Box {
  static constexpr Index kZ = Z, kY = Y, kX = X, kCount = Z * Y * X;

  DEVICE static Point point() { return {Z, Y, X}; }
  DEVICE static bool holds(Point p) { return p.z >= 0 && p.z < Z && p.y >= 0 && p.y < Y && p.x >= 0 && p.x < X; }

  // The dense number of a point, width fastest, in the box that follows `boxes` whole ones.
  DEVICE static Index number(Point p, Index boxes = 0) { return ((boxes * Z + p.z) * Y + p.y) * X + p.x; }

  // The inverse: gives the point, and leaves the count of whole boxes in `number`.
  DEVICE static Point take(Index& number) {
    const Index x = take_digit(number, X);
    const Index y = take_digit(number, Y);
    return {take_digit(number, Z), y, x};
  }

  DEVICE static Point at(Index number) { return take(number); }
};

// The same for an image, whose extents are among the Sizes. Its leading axes beyond Rank have only the coordinate 0.
template <int Rank>
struct Image {
  DEVICE bool holds(Point p) const {
    return (Rank < 3 || within(p.z, z)) & (Rank < 2 || within(p.y, y)) & within(p.x, x);
  }

  DEVICE Index number(Point p, Index images = 0) const {
    if constexpr (Rank >= 3) images = images * z.value + p.z;
    if constexpr (Rank >= 2) images = images * y.value + p.y;
    return images * x.value + p.x;
  }

  DEVICE Point take(Index& number) const {
    const Index along_x = take_digit(number, x);
    const Index along_y = Rank < 2 ? 0 : take_digit(number, y);
    return {Rank < 3 ? 0 : take_digit(number, z), along_y, along_x};
  }

  DEVICE static bool within(Index at, const Radix<Index>& extent) { return (at >= 0) & (at < extent.value); }

  Radix<Index> z, y, x;
};

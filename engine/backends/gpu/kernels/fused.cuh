// What generated passes are built from. Every unit holds it once, after the prelude.

namespace fused {

// Each fused multiply-add is written out, and no other is allowed. Left to itself, a compiler would round one pass
// differently in each kernel that it is part of.
DEVICE float multiply(float a, float b) {
#ifdef __CUDACC__
  return __fmul_rn(a, b);
#else
#pragma clang fp contract(off)
  return a * b;
#endif
}

// A pass has some 30 instructions for an element before its arithmetic takes longer than its traffic. erff() or a
// division would take most of those, so the activations do without.
DEVICE float sigmoid(float x) { return reciprocal(1.0f + expf(-x)); }

DEVICE float silu_slope(float x) {
  const float gate = sigmoid(x);
  return fmaf(multiply(x, gate), 1.0f - gate, gate);
}

// The polynomial is a minimax fit to log2 of the tail beyond |x|. It falls for ever, so it needs no limit on x.
DEVICE float normal_cdf(float x) {
  constexpr float kTerms[] = {3.37377496e-5f,  -1.61293516e-4f, -1.91704341e-4f, 7.12686637e-3f,
                              -5.25336154e-2f, -0.459198296f,   -1.151106f,      -1.0f};
  float exponent = -2.3349437e-6f;
  UNROLL for (int i = 0; i < 8; ++i) exponent = fmaf(exponent, fabsf(x), kTerms[i]);
  const float tail = power_of_two(exponent);
  return x > 0.0f ? 1.0f - tail : tail;
}

DEVICE float gelu_slope(float x, float cdf) {
  return fmaf(x, power_of_two(fmaf(multiply(x, x), -0.72134752f, -1.32574806f)), cdf);
}

// As ScalarOp::kRandom defines them.
DEVICE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

DEVICE float random_uniform(float key, float counter) {
  return to_float(scramble(scramble(__float_as_uint(key) + 1) ^ __float_as_uint(counter)) >> 8) / 16777216.0f;
}

// A register that holds an i32 is a float with the same bits.
DEVICE i32 whole(float x) { return i32(__float_as_uint(x)); }

template <typename T>
DEVICE float to_register(T x) {
  return to_float(x);
}

DEVICE float to_register(i32 x) { return from_bits(u32(x)); }

template <typename T>
DEVICE T from_register(float x) {
  return from_float<T>(x);
}

template <>
DEVICE i32 from_register<i32>(float x) {
  return whole(x);
}

DEVICE float to_integer(float x) {
  return to_register(x >= 2147483648.0f ? 2147483647 : is_nan(x) ? 0 : i32(fmaxf(x, -2147483648.0f)));
}

DEVICE float divide_integers(float a, float b) {
  if (whole(b) == -1) return from_bits(0u - __float_as_uint(a));
  return to_register(whole(b) == 0 ? 0 : whole(a) / whole(b));
}

// N elements in registers, as packs of P.
template <typename T, int N, int P>
struct Vector {
  Pack<T, P> packs[N / P];

  DEVICE float get(int i) const { return to_register(packs[i / P].v[i % P]); }
  DEVICE void set(int i, float x) { packs[i / P].v[i % P] = from_register<T>(x); }

  // `step` is the distance between packs, in elements.
  template <typename Index>
  DEVICE void load(const T* from, Index step) {
    UNROLL for (int i = 0; i < N / P; ++i) packs[i] = *reinterpret_cast<const Pack<T, P>*>(from + i * step);
  }
  template <typename Index>
  DEVICE void store(T* to, Index step) const {
    UNROLL for (int i = 0; i < N / P; ++i) * reinterpret_cast<Pack<T, P>*>(to + i * step) = packs[i];
  }
};

// A Vector of 16-bit elements that is only read, held as the words that it came in. A Vector would be split into a
// register for each element as soon as it is loaded, which waits for the load.
template <typename T, int N, int P>
struct Pairs {
  Vector<u32, N / 2, P / 2> words;

  DEVICE float get(int i) const {
    const u32 word = words.packs[i / P].v[i % P / 2];
    return to_float(T{static_cast<unsigned short>(i % 2 == 0 ? word : word >> 16)});
  }
  template <typename Index>
  DEVICE void load(const T* from, Index step) {
    words.load(reinterpret_cast<const u32*>(from), step / 2);
  }
};

// An accumulator's add() is also given the number of its values so far, this one included, and that number's inverse.
struct Sum {
  float value;

  static DEVICE Sum empty() { return {0.0f}; }
  DEVICE void add(float x, float, float) { value += x; }
  DEVICE void merge(Sum other) { value += other.value; }
  DEVICE Sum of_lane(int mask) const { return {shuffle_xor(value, mask)}; }
};

struct Max {
  float value;

  static DEVICE Max empty() { return {-infinity()}; }
  DEVICE void add(float x, float, float) { value = fmaxf(value, x); }
  DEVICE void merge(Max other) { value = fmaxf(value, other.value); }
  DEVICE Max of_lane(int mask) const { return {shuffle_xor(value, mask)}; }
};

// Welford's update and Chan's merge, which lose nothing to a large mean.
struct Moments {
  float value;  // The mean.
  float squares;
  float count;

  static DEVICE Moments empty() { return {0.0f, 0.0f, 0.0f}; }
  DEVICE void add(float x, float seen, float weight) {
    const float deviation = x - value;
    value = fmaf(deviation, weight, value);
    squares = fmaf(deviation, x - value, squares);
    count = seen;
  }
  DEVICE void merge(Moments other) {
    const float share = other.count / fmaxf(count + other.count, 1.0f);
    const float deviation = other.value - value;
    value = fmaf(deviation, share, value);
    squares += fmaf(deviation * share * count, deviation, other.squares);
    count += other.count;
  }
  DEVICE Moments of_lane(int mask) const {
    return {shuffle_xor(value, mask), shuffle_xor(squares, mask), shuffle_xor(count, mask)};
  }
  DEVICE float variance() const { return squares / count; }
};

// Where a reduction's results go.
template <typename T, typename Variance = T>
struct Results {
  T* values;
  Variance* variances;

  template <typename Index, typename Accumulator>
  DEVICE void write(Index index, Accumulator total) const {
    values[index] = from_float<T>(total.value);
  }
  template <typename Index>
  DEVICE void write(Index index, Moments total) const {
    values[index] = from_float<T>(total.value);
    variances[index] = from_float<Variance>(total.variance());
  }
};

}  // namespace fused

// What generated fused kernels are built from. Every unit holds it once, after the prelude.

namespace fused {

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE float silu_slope(float x) {
  const float gate = sigmoid(x);
  return gate + x * gate * (1.0f - gate);
}

DEVICE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
DEVICE float gelu_slope(float x) { return normal_cdf(x) + x * 0.39894228f * expf(-0.5f * x * x); }

// As ScalarOp::kRandom defines them.
DEVICE u32 scramble(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

DEVICE float random_uniform(float key, float counter) {
  return to_float(scramble(scramble(__float_as_uint(key) + 1) ^ __float_as_uint(counter)) >> 8) / 16777216.0f;
}

// N elements in registers, as packs of P.
template <typename T, int N, int P>
struct Vector {
  Pack<T, P> packs[N / P];

  DEVICE float get(int i) const { return to_float(packs[i / P].v[i % P]); }
  DEVICE void set(int i, float x) { packs[i / P].v[i % P] = from_float<T>(x); }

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
    value += deviation * weight;
    squares += deviation * (x - value);
    count = seen;
  }
  DEVICE void merge(Moments other) {
    const float share = other.count / fmaxf(count + other.count, 1.0f);
    const float deviation = other.value - value;
    value += deviation * share;
    squares += other.squares + deviation * share * count * deviation;
    count += other.count;
  }
  DEVICE Moments of_lane(int mask) const {
    return {shuffle_xor(value, mask), shuffle_xor(squares, mask), shuffle_xor(count, mask)};
  }
  DEVICE float variance() const { return squares / count; }
};

// The merges below are called by all threads of a block, and go in a fixed order.

// The block is [rows][columns], and each thread has N results of its own column. Thread i gets the block's result i,
// for i < columns * N.
template <int kThreads, typename Accumulator, int N>
DEVICE Accumulator merge_down(const Accumulator (&mine)[N], u32 columns) {
  __shared__ Accumulator all[kThreads * N];
  UNROLL for (int i = 0; i < N; ++i) all[threadIdx.x * N + i] = mine[i];
  __syncthreads();
  Accumulator total = Accumulator::empty();
  if (threadIdx.x < columns * N) {
    UNROLL_BY(4) for (u32 i = threadIdx.x; i < kThreads * N; i += columns * N) total.merge(all[i]);
  }
  __syncthreads();
  return total;
}

// Each `group` consecutive threads, a power of two, share one result, which the first of them gets.
template <int kThreads, typename Accumulator, int N>
DEVICE Accumulator merge_across(const Accumulator (&mine)[N], u32 group) {
  Accumulator total = mine[0];
  UNROLL for (int i = 1; i < N; ++i) total.merge(mine[i]);
  UNROLL_BY(1) for (u32 mask = 1; mask < minimum<u32>(group, kLanes); mask *= 2) total.merge(total.of_lane(mask));
  if (group > kLanes) {
    __shared__ Accumulator warps[kThreads / kLanes];
    if (threadIdx.x % kLanes == 0) warps[threadIdx.x / kLanes] = total;
    __syncthreads();
    if ((threadIdx.x & (group - 1)) == 0) {
      UNROLL_BY(1) for (u32 i = 1; i < group / kLanes; ++i) total.merge(warps[threadIdx.x / kLanes + i]);
    }
    __syncthreads();
  }
  return total;
}

// A reduction's second stage: a group of threads merges the `count` parts of one result.
template <int kThreads, typename Accumulator>
DEVICE Accumulator merge_parts(const Accumulator* parts, u32 result, u32 count, u32 group) {
  Accumulator mine[1] = {Accumulator::empty()};
  UNROLL_BY(4) for (u32 part = threadIdx.x & (group - 1); part < count; part += group) {
    mine[0].merge(parts[result * count + part]);
  }
  return merge_across<kThreads>(mine, group);
}

}  // namespace fused

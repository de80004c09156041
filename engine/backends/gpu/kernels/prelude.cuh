// The dialect of all kernels: CUDA C++17 with no #include, which NVRTC, hipRTC and the tests' emulator accept. Only
// it and the files behind mma.cuh tell vendors apart. kLanes, the width of a warp, is defined before it.

using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using u8 = unsigned char;

// KERNEL(threads)(const float* x, float* y) { ... } is a source's entry point. The emulator brings its own.
#ifndef KERNEL
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads) KERNEL_NAME
#define END_KERNEL
#define DEVICE __device__ inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(factor) PRAGMA(unroll factor)
#endif

// A KERNEL that may use as many registers as leave room for `blocks` on a multiprocessor. AMD's have enough anyway.
#ifdef __CUDACC__
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks) KERNEL_NAME
#else
#define RESIDENT_KERNEL(threads, blocks) KERNEL(threads)
#endif

// Only for storage: all arithmetic is in fp32.
struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

// Moves in one access, if it is no larger than 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T v[N];
};

template <typename T>
DEVICE T minimum(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
DEVICE T maximum(T a, T b) {
  return a < b ? b : a;
}

DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE float infinity() { return from_bits(0x7f800000u); }
DEVICE bool is_nan(float x) { return x != x; }

template <typename T>
DEVICE float to_float(T x) {
  return static_cast<float>(x);
}

DEVICE float to_float(bf16 x) { return from_bits(static_cast<u32>(x.bits) << 16); }

// Floating-point types round to nearest, ties to even.
template <typename T>
DEVICE T from_float(float x) {
  return static_cast<T>(x);
}

template <>
DEVICE bf16 from_float<bf16>(float x) {
  bf16 result;
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  const u32 bits = __float_as_uint(x);
  result.bits = is_nan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

#ifdef __CUDACC__

DEVICE float to_float(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

template <>
DEVICE f16 from_float<f16>(float x) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

// Subnormal results may be 0. To keep them, exp2f() takes three more instructions.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// To one unit in the last place. A division has a slow path, whose branch keeps the elements of a vector apart.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }

DEVICE Pack<float, 4> read_quad(const float* from) { return *reinterpret_cast<const Pack<float, 4>*>(from); }

#else

DEVICE float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }

template <>
DEVICE f16 from_float<f16>(float x) {
  return {__builtin_bit_cast(unsigned short, static_cast<_Float16>(x))};
}

DEVICE float power_of_two(float x) { return exp2f(x); }
DEVICE float reciprocal(float x) { return 1.0f / x; }

DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, kLanes); }

// As a Pack, HIP's compiler would split many of these reads from shared memory.
DEVICE Pack<float, 4> read_quad(const float* from) {
  using Quad = float __attribute__((vector_size(16)));
  const Quad quad = *reinterpret_cast<const Quad*>(from);
  return {{quad[0], quad[1], quad[2], quad[3]}};
}

#endif

// Like shuffle_xor, these must be called by all lanes of a warp. Each lane gets the same bits.
DEVICE float warp_sum(float x) {
  UNROLL for (int mask = kLanes / 2; mask > 0; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

DEVICE float warp_max(float x) {
  UNROLL for (int mask = kLanes / 2; mask > 0; mask /= 2) x = fmaxf(x, shuffle_xor(x, mask));
  return x;
}

// What a vendor's compiler has built in, for the host's. It comes between abi.h and the prelude.

namespace traind::emulator {

static Context* context;

template <typename Struct>
struct Parameter {
  static constexpr int kPointers = 0;
  static constexpr bool kIsReadOnly = true;
  static constexpr unsigned kStructBytes = sizeof(Struct);

  static Struct from(void* address) { return *static_cast<const Struct*>(address); }
};

template <typename Element>
struct Parameter<Element*> {
  static constexpr int kPointers = 1;
  static constexpr bool kIsReadOnly = __is_same(Element, const Element);
  static constexpr unsigned kStructBytes = 0;

  static Element* from(void* pointer) { return static_cast<Element*>(pointer); }
};

template <auto kBody, typename Signature = decltype(kBody)>
struct Exported;

template <auto kBody, typename... Types>
struct Exported<kBody, void (*)(Types...)> {
  template <int... kIndices>
  static void run(Context& running, void* const* arguments) {
    context = &running;
    kBody(Parameter<Types>::from(arguments[kIndices])...);
  }

  static constexpr bool kIsReadOnly[] = {Parameter<Types>::kIsReadOnly..., true};

  static constexpr Entry entry(unsigned thread_limit, bool has_matrix_tiles) {
    return {run<__integer_pack(int{sizeof...(Types)})...>,
            (Parameter<Types>::kPointers + ... + 0),
            (Parameter<Types>::kStructBytes + ... + 0),
            thread_limit,
            kIsReadOnly,
            has_matrix_tiles ? 1.0 / 16 : 1.0};
  }
};

}  // namespace traind::emulator

// A source with mma.cuh hides this with its own. The tuner then finds it quicker than a plain one, as on a GPU.
constexpr int kLaneSums = 0;

#define KERNEL(threads)                      \
  constexpr unsigned kThreadLimit = threads; \
  static void kernel_body
#define END_KERNEL                                                                              \
  extern "C" __attribute__((visibility("default"))) const traind::emulator::Entry KERNEL_NAME = \
      traind::emulator::Exported<kernel_body>::entry(kThreadLimit, kLaneSums > 0);
#define DEVICE inline
#define UNROLL
#define UNROLL_BY(factor)

// The emulator finds these in the module's symbol table, to fill them with garbage before each block.
#define __shared__ static __attribute__((used))

#define threadIdx (traind::emulator::context->thread_index)
#define blockIdx (traind::emulator::context->block_index)
#define blockDim (traind::emulator::context->block_size)
#define gridDim (traind::emulator::context->grid_size)
#define __syncthreads() traind::emulator::context->barrier(*traind::emulator::context, __LINE__)
#define __shfl_xor(value, mask, width) traind::emulator::context->shuffle_xor(*traind::emulator::context, value, mask)
#define __device__
#define __threadfence()
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)

// Blocks run one at a time.
inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned before = *counter;
  *counter = before >= limit ? 0 : before + 1;
  return before;
}

extern "C" {
float fabsf(float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float logf(float) noexcept;
float sqrtf(float) noexcept;
float sinf(float) noexcept;
float cosf(float) noexcept;
float floorf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;

// -fsanitize=alignment calls this. `site` starts with a file's name and a line.
__attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1_abort(void* site, void*) {
  traind::emulator::context->misaligned(*traind::emulator::context,
                                        static_cast<int*>(site)[sizeof(char*) / sizeof(int)]);
  __builtin_trap();
}
}

// The PTX instructions that mma_nvidia.cuh writes as inline assembly.
namespace ptx {

using traind::emulator::context;
using traind::emulator::Instruction;

template <bool kIsBf16>
void mma_m16n8k16(float* d, const unsigned* a, const unsigned* b) {
  context->execute(*context, kIsBf16 ? Instruction::kMmaBf16 : Instruction::kMmaF16, d, a, b);
}

template <bool kTransposes>
void ldmatrix_x4(unsigned* d, const void* row) {
  context->execute(*context, kTransposes ? Instruction::kLdmatrixTrans : Instruction::kLdmatrix, d, row, nullptr);
}

// The source is read here, where a sanitizer sees it.
inline void cp_async_16(void* to, const void* from, unsigned source_bytes) {
  struct alignas(16) Bytes {
    unsigned words[4];
  };
  const Bytes bytes = source_bytes == 0 ? Bytes{} : *static_cast<const Bytes*>(from);
  *static_cast<Bytes*>(to) = {~0u, ~0u, ~0u, ~0u};
  context->copy_async(*context, to, &bytes);
}

inline void cp_async_commit_group() { context->commit_copies(*context); }

template <int kPending>
void cp_async_wait_group() {
  context->wait_for_copies(*context, kPending);
}

template <bool kIsBf16>
unsigned cvt_rn_x2(float high, float low) {
  const auto round = [](float x) -> unsigned {
    if (!kIsBf16) return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}

}  // namespace ptx

// AMD's builtins. MFMA's last three arguments broadcast between lanes, and only their default of 0 is modelled.
#define AMD_PRODUCT(instruction, a, b, c)                                                                      \
  ({                                                                                                           \
    const auto first = a;                                                                                      \
    const auto second = b;                                                                                     \
    auto result = c;                                                                                           \
    traind::emulator::context->execute(*traind::emulator::context, traind::emulator::Instruction::instruction, \
                                       &result, &first, &second);                                              \
    result;                                                                                                    \
  })
#define AMD_MFMA(instruction, a, b, c, cbsz, abid, blgp) \
  ({                                                     \
    static_assert(cbsz == 0 && abid == 0 && blgp == 0);  \
    AMD_PRODUCT(instruction, a, b, c);                   \
  })
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) AMD_MFMA(kMfmaBf16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) AMD_MFMA(kMfmaF16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) AMD_PRODUCT(kWmmaBf16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) AMD_PRODUCT(kWmmaF16, __VA_ARGS__)

// The tiles of mma.cuh on sm_80 and later: a product is two of mma.sync.m16n8k16, and a fragment is one ldmatrix.

// One function for each PTX instruction. The emulator brings its own.
#ifdef __CUDACC__
namespace ptx {

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

template <bool IsBf16>
DEVICE void mma_m16n8k16(float* d, const u32* a, const u32* b) {
#define MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IsBf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

template <bool Transposes>
DEVICE void ldmatrix_x4(u32* d, const void* row) {
#define LDMATRIX(modifier)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                               \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (Transposes) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
#undef LDMATRIX
}

DEVICE void cp_async_16(void* to, const void* from, u32 source_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(source_bytes)
               : "memory");
}

DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

template <bool IsBf16>
DEVICE u32 cvt_rn_x2(float high, float low) {
  u32 pair;
  if constexpr (IsBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace ptx
#endif

constexpr int kLaneSums = 8;
constexpr int kLaneRows = 2;
constexpr int kRun = 2;
constexpr int kRowMasks = 1 | 2;
constexpr bool kHasAsyncCopies = true;
constexpr bool kReadsAcrossQuickly = true;

struct Accumulator {
  DEVICE static constexpr int lane_row(int n) { return n / 2 % 2; }
  DEVICE static u32 row(int n) { return threadIdx.x % 32 / 4 + lane_row(n) * 8; }
  DEVICE static u32 column(int n) { return threadIdx.x % 4 * 2 + n % 2 + n / 4 * 8; }

  float v[kLaneSums];
};

// A word for each 8 by 8 quarter. The left operand has them by rows first, and the right one by depth first.
struct LeftFragment {
  u32 words[4];
};

struct RightFragment {
  u32 words[4];
};

// Each 8 lanes name the rows of one quarter, which starts at `line` and `depth`.
template <typename Fragment, bool DepthIsColumns, typename Tile>
DEVICE Fragment load_quarters(const Tile& tile, u32 line, u32 depth) {
  Fragment fragment;
  const u32 row = threadIdx.x % 8;
  ptx::ldmatrix_x4<!DepthIsColumns>(fragment.words,
                                    DepthIsColumns ? tile.at(line + row, depth) : tile.at(depth + row, line));
  return fragment;
}

template <bool DepthIsColumns, typename Tile>
DEVICE LeftFragment load_left(const Tile& tile, u32 row, u32 depth) {
  return load_quarters<LeftFragment, DepthIsColumns>(tile, row + (threadIdx.x & 8), depth + (threadIdx.x & 16) / 2);
}

template <bool DepthIsColumns, typename Tile>
DEVICE RightFragment load_right(const Tile& tile, u32 column, u32 depth) {
  return load_quarters<RightFragment, DepthIsColumns>(tile, column + (threadIdx.x & 16) / 2, depth + (threadIdx.x & 8));
}

DEVICE void multiply_add(Accumulator& sums, const LeftFragment& left, const RightFragment& right) {
  ptx::mma_m16n8k16<kIsBf16>(sums.v, left.words, right.words);
  ptx::mma_m16n8k16<kIsBf16>(sums.v + 4, left.words, right.words + 2);
}

DEVICE u32 round_pair(float first, float second) { return ptx::cvt_rn_x2<kIsBf16>(second, first); }

DEVICE LeftFragment as_left(const Accumulator& sums) {
  LeftFragment left;
  UNROLL for (int i = 0; i < 4; ++i) left.words[i] = round_pair(sums.v[2 * i], sums.v[2 * i + 1]);
  return left;
}

DEVICE void start_copy(T* to, const T* from, bool wanted) { ptx::cp_async_16(to, from, wanted ? 16 : 0); }
DEVICE void commit_copies() { ptx::cp_async_commit_group(); }

template <int Pending>
DEVICE void wait_for_copies() {
  ptx::cp_async_wait_group<Pending>();
}

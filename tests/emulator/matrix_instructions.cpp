#include "tests/emulator/matrix_instructions.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace traind::emulator {
namespace {

// Where an element of a matrix is: a lane, and an index among the elements in that lane's registers, lowest bits first.
struct Home {
  int lane;
  int index;
};

// D = A * B + D, where A is 16 by 16 and B is 16 by kColumns. From "Matrix Fragments for mma.m16n8k16" in the PTX ISA.
struct MmaSync {
  static constexpr size_t kLanes = 32;
  static constexpr int kColumns = 8;
  static constexpr Home a(int i, int k) { return {i % 8 * 4 + k % 8 / 2, k % 2 + i / 8 * 2 + k / 8 * 4}; }
  static constexpr Home b(int k, int j) { return {j * 4 + k % 8 / 2, k % 2 + k / 8 * 2}; }
  static constexpr Home d(int i, int j) { return {i % 8 * 4 + j / 2, j % 2 + i / 8 * 2}; }
};

// V_MFMA_F32_16X16X16, from "Matrix Arithmetic Instructions" in the CDNA 2 and CDNA 3 ISA.
struct Mfma {
  static constexpr size_t kLanes = 64;
  static constexpr int kColumns = 16;
  static constexpr Home a(int i, int k) { return {k / 4 * 16 + i, k % 4}; }
  static constexpr Home b(int k, int j) { return {k / 4 * 16 + j, k % 4}; }
  static constexpr Home d(int i, int j) { return {i / 4 * 16 + j, i % 4}; }
};

// V_WMMA_F32_16X16X16 in wave32, from "Wave Matrix Multiply Accumulate" in the RDNA 3 ISA.
struct Wmma {
  static constexpr size_t kLanes = 32;
  static constexpr int kColumns = 16;
  static constexpr Home a(int i, int k) { return {i, k}; }
  static constexpr Home b(int k, int j) { return {j, k}; }
  static constexpr Home d(int i, int j) { return {i % 2 * 16 + j, i / 2}; }
};

float element(const void* registers, int index, bool is_bf16) {
  uint16_t bits = 0;
  std::memcpy(&bits, static_cast<const uint16_t*>(registers) + index, sizeof bits);
  if (is_bf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  return std::bit_cast<_Float16>(bits);
}

template <typename Layout>
const char* multiply(std::span<const Registers> lanes, bool is_bf16, bool has_wrong_layout) {
  if (lanes.size() != Layout::kLanes) return "a matrix instruction is for warps of another width";
  std::array<std::array<float, Layout::kColumns>, 16> b{};
  for (int k = 0; k < 16; ++k) {
    for (int j = 0; j < Layout::kColumns; ++j) {
      b[k][j] = element(lanes[Layout::b(k, j).lane].b, Layout::b(k, j).index, is_bf16);
    }
  }
  for (int i = 0; i < 16; ++i) {
    std::array<float, Layout::kColumns> sums{};
    for (int k = 0; k < 16; ++k) {
      const float a = element(lanes[Layout::a(i, k).lane].a, Layout::a(i, k).index, is_bf16);
      for (int j = 0; j < Layout::kColumns; ++j) sums[j] += a * b[k][j];
    }
    for (int j = 0; j < Layout::kColumns; ++j) {
      const Home home = has_wrong_layout ? Layout::d(i ^ 1, j ^ 1) : Layout::d(i, j);
      static_cast<float*>(lanes[home.lane].d)[home.index] += sums[j];
    }
  }
  return nullptr;
}

bool halves_agree(std::span<const Registers> lanes) {
  constexpr size_t kOperandBytes = 32;
  for (size_t lane = 16; lane < lanes.size(); ++lane) {
    if (std::memcmp(lanes[lane].a, lanes[lane - 16].a, kOperandBytes) != 0) return false;
    if (std::memcmp(lanes[lane].b, lanes[lane - 16].b, kOperandBytes) != 0) return false;
  }
  return true;
}

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Each four lanes receive a row in their register m, or
// with .trans a column.
const char* load_matrices(std::span<const Registers> lanes, bool transposes) {
  if (lanes.size() != 32) return "ldmatrix is for warps of 32";
  for (int source = 0; source < 32; ++source) {
    if (reinterpret_cast<uintptr_t>(lanes[source].a) % 16 != 0) return "a row of ldmatrix is misaligned";
    std::array<uint16_t, 8> values{};
    std::memcpy(values.data(), lanes[source].a, sizeof values);
    for (int position = 0; position < 8; ++position) {
      const int row = transposes ? position : source % 8;
      const int column = transposes ? source % 8 : position;
      const int index = source / 8 * 2 + column % 2;
      std::memcpy(static_cast<uint16_t*>(lanes[row * 4 + column / 2].d) + index, &values[position], sizeof(uint16_t));
    }
  }
  return nullptr;
}

}  // namespace

const char* execute(Instruction instruction, std::span<const Registers> lanes, bool has_wrong_layout) {
  using enum Instruction;
  switch (instruction) {
    case kMmaBf16:
    case kMmaF16: return multiply<MmaSync>(lanes, instruction == kMmaBf16, has_wrong_layout);
    case kMfmaBf16:
    case kMfmaF16: return multiply<Mfma>(lanes, instruction == kMfmaBf16, has_wrong_layout);
    case kWmmaBf16:
    case kWmmaF16:
      if (!halves_agree(lanes)) return "the halves of a warp give WMMA different operands";
      return multiply<Wmma>(lanes, instruction == kWmmaBf16, has_wrong_layout);
    case kLdmatrix:
    case kLdmatrixTrans: return load_matrices(lanes, instruction == kLdmatrixTrans);
  }
  return "there is no such instruction";
}

}  // namespace traind::emulator

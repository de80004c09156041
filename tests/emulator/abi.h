// What the emulator and the kernels that it compiles share. Its text is also put before every unit, so it includes
// nothing.
#ifndef TRAIND_TESTS_EMULATOR_ABI_H
#define TRAIND_TESTS_EMULATOR_ABI_H

namespace traind::emulator {

struct Index3 {
  unsigned x;
  unsigned y;
  unsigned z;
};

// What all lanes of a warp execute together.
enum class Instruction { kMmaBf16, kMmaF16, kMfmaBf16, kMfmaF16, kWmmaBf16, kWmmaF16, kLdmatrix, kLdmatrixTrans };

// A lane's operands. A product adds to `d`. For ldmatrix, `a` is the address of a row.
struct Registers {
  void* d;
  const void* a;
  const void* b;
};

// The thread that is running, and its ways to give way. `line` tells one barrier from another.
struct Context {
  Index3 thread_index;
  Index3 block_index;
  Index3 block_size;
  Index3 grid_size;

  void (*barrier)(Context& context, int line);
  float (*shuffle_xor)(Context& context, float value, int mask);
  void (*misaligned)(Context& context, int line);  // Never returns.
  void (*execute)(Context& context, Instruction instruction, void* d, const void* a, const void* b);

  // The 16 bytes land only once the thread waits for their group.
  void (*copy_async)(Context& context, void* to, const void* bytes);
  void (*commit_copies)(Context& context);
  void (*wait_for_copies)(Context& context, int pending_groups);
};

// What a module exports under a kernel's name.
struct Entry {
  void (*run)(Context& context, void* const* arguments);  // A struct is given by its address.
  int pointer_count;
  unsigned struct_bytes;
  unsigned thread_limit;
  const bool* is_read_only;  // By parameter.
  double pace;               // What a thread adds to a device's clock, beside one of a plain kernel.
};

}  // namespace traind::emulator

#endif

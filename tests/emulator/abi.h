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

// The thread that is running, and its ways to give way. `line` tells one barrier from another.
struct Context {
  Index3 thread_index;
  Index3 block_index;
  Index3 block_size;
  Index3 grid_size;

  void (*barrier)(Context& context, int line);
  float (*shuffle_xor)(Context& context, float value, int mask);
  void (*misaligned)(Context& context, int line);  // Never returns.
};

// What a module exports under a kernel's name.
struct Entry {
  void (*run)(Context& context, void* const* arguments);  // A struct is given by its address.
  int pointer_count;
  unsigned struct_bytes;
  unsigned thread_limit;
  const bool* is_read_only;  // By parameter.
};

}  // namespace traind::emulator

#endif

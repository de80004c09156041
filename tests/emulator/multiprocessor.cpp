#include "tests/emulator/multiprocessor.h"

#include <boost/context/fiber.hpp>
#include <cstring>

#include "base/error.h"
#include "tests/emulator/matrix_instructions.h"

namespace traind::emulator {
namespace {

using boost::context::fiber;

// Lends a fiber its thread's memory.
struct Stack {
  static constexpr size_t kBytes = (128 << 10) + 320;  // Not a power of two, lest all stacks share their cache sets.

  boost::context::stack_context allocate() const { return {kBytes, memory + kBytes}; }
  void deallocate(boost::context::stack_context& /*stack*/) const {}

  std::byte* memory;
};

// Why a thread gave way.
struct Stop {
  enum Kind { kEnd, kBarrier, kShuffle, kMatrix, kMisaligned } kind = kEnd;
  int line = 0;
  Instruction instruction{};

  bool operator==(const Stop&) const = default;
};

std::string to_string(const Stop& stop) {
  if (stop.kind == Stop::kBarrier) return fmt::format("at the barrier in line {}", stop.line);
  if (stop.kind == Stop::kMatrix) return fmt::format("at matrix instruction {}", static_cast<int>(stop.instruction));
  return stop.kind == Stop::kShuffle ? "at a shuffle" : "finished";
}

// A thread's asynchronous copies that have not landed.
class Copies {
 public:
  void start(void* to, const void* bytes) {
    pending_.push_back({to, {}, groups_});
    std::memcpy(pending_.back().bytes.data(), bytes, sizeof(Copy::bytes));
  }

  void commit() { ++groups_; }

  void wait(int pending_groups) {
    auto copy = pending_.begin();
    for (; copy != pending_.end() && copy->group < groups_ - pending_groups; ++copy) {
      std::memcpy(copy->to, copy->bytes.data(), sizeof copy->bytes);
    }
    pending_.erase(pending_.begin(), copy);
  }

  void forget() { pending_.clear(); }

 private:
  struct Copy {
    void* to;
    std::array<std::byte, 16> bytes;
    int64_t group;
  };

  std::vector<Copy> pending_;
  int64_t groups_ = 0;
};

class Fibers final : public Multiprocessor, private Context {
 public:
  Fibers(int lanes, bool reversed, bool has_wrong_layout)
      : Context{}, lanes_(lanes), reversed_(reversed), has_wrong_layout_(has_wrong_layout), registers_(lanes) {
    barrier = [](Context& self, int line) { static_cast<Fibers&>(self).give_way({Stop::kBarrier, line}); };
    misaligned = [](Context& self, int line) { static_cast<Fibers&>(self).give_way({Stop::kMisaligned, line}); };
    shuffle_xor = [](Context& self, float value, int mask) { return static_cast<Fibers&>(self).shuffle(value, mask); };
    execute = [](Context& self, Instruction instruction, void* d, const void* a, const void* b) {
      auto& fibers = static_cast<Fibers&>(self);
      fibers.registers_[self.thread_index.x & (fibers.lanes_ - 1)] = {d, a, b};
      fibers.give_way({Stop::kMatrix, 0, instruction});
    };
    copy_async = [](Context& self, void* to, const void* bytes) { copies_of(self).start(to, bytes); };
    commit_copies = [](Context& self) { copies_of(self).commit(); };
    wait_for_copies = [](Context& self, int pending_groups) { copies_of(self).wait(pending_groups); };
  }

  void run(const LoadedKernel& kernel, const gpu::Grid& grid, void* const* arguments) override {
    kernel_ = &kernel;
    arguments_ = arguments;
    block_size = {grid.threads, 1, 1};
    grid_size = {grid.blocks[0], grid.blocks[1], grid.blocks[2]};
    if (threads_.size() < grid.threads) threads_.resize(grid.threads);
    const uint64_t blocks = uint64_t{grid_size.x} * grid_size.y * grid_size.z;
    for (uint64_t turn = 0; turn < blocks; ++turn) {
      const uint64_t block = in_order(turn, blocks);
      block_index = {static_cast<unsigned>(block % grid_size.x),
                     static_cast<unsigned>(block / grid_size.x % grid_size.y),
                     static_cast<unsigned>(block / grid_size.x / grid_size.y)};
      run_block();
    }
  }

 private:
  struct Thread {
    std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(Stack::kBytes);
    fiber suspended;  // Empty until the thread starts, and again once it has ended.
    Stop stop;
    int mask = 0;
    float offered = 0;
    float received = 0;
    Copies copies;
  };

  static Copies& copies_of(Context& self) { return static_cast<Fibers&>(self).threads_[self.thread_index.x].copies; }

  uint64_t in_order(uint64_t turn, uint64_t count) const { return reversed_ ? count - 1 - turn : turn; }

  void run_block() {
    for (const std::span<std::byte> array : kernel_->shared_arrays) std::ranges::fill(array, kGarbage);
    const unsigned warps = block_size.x / lanes_;
    do {
      for (unsigned turn = 0; turn < warps; ++turn) run_warp(in_order(turn, warps) * lanes_);
      for (unsigned warp = 1; warp < warps; ++warp) expect_together(0, warp * lanes_);
    } while (threads_[0].stop.kind != Stop::kEnd);
  }

  // Until its next barrier, or its end.
  void run_warp(unsigned first) {
    while (true) {
      for (unsigned turn = 0; turn < lanes_; ++turn) resume(first + in_order(turn, lanes_));
      for (unsigned lane = 1; lane < lanes_; ++lane) expect_together(first, first + lane);
      const Stop& stop = threads_[first].stop;
      if (stop.kind == Stop::kMatrix) {
        if (const char* misuse = emulator::execute(stop.instruction, registers_, has_wrong_layout_)) fault(misuse);
        continue;
      }
      if (stop.kind != Stop::kShuffle) return;
      for (unsigned lane = 0; lane < lanes_; ++lane) {
        Thread& thread = threads_[first + lane];
        const unsigned partner = lane ^ thread.mask;
        if (partner >= lanes_) fault(fmt::format("a shuffle's mask is {}, with {} lanes", thread.mask, lanes_));
        thread.received = threads_[first + partner].offered;
      }
    }
  }

  void resume(unsigned index) {
    Thread& thread = threads_[index];
    thread_index.x = index;
    if (!thread.suspended) {
      thread.suspended = fiber(std::allocator_arg, Stack{thread.stack.get()}, [this, &thread](fiber&& scheduler) {
        scheduler_ = std::move(scheduler);
        kernel_->entry.run(*this, arguments_);
        thread.stop = {};
        thread.copies.forget();
        return std::move(scheduler_);
      });
    }
    thread.suspended = std::move(thread.suspended).resume();
    if (thread.stop.kind == Stop::kMisaligned) {
      fault(fmt::format("thread {} made a misaligned access in line {}", index, thread.stop.line));
    }
  }

  void give_way(const Stop& stop) {
    threads_[thread_index.x].stop = stop;
    scheduler_ = std::move(scheduler_).resume();
  }

  float shuffle(float value, int mask) {
    Thread& thread = threads_[thread_index.x];
    thread.offered = value;
    thread.mask = mask;
    give_way({Stop::kShuffle});
    return thread.received;
  }

  void expect_together(unsigned one, unsigned other) {
    if (threads_[one].stop == threads_[other].stop) return;
    fault(fmt::format("threads diverge: {} is {}, and {} is {}", one, to_string(threads_[one].stop), other,
                      to_string(threads_[other].stop)));
  }

  [[noreturn]] void fault(const std::string& what) {
    threads_.clear();
    fail(ErrorCode::kInternal, "{}, block ({}, {}, {}): {}", kernel_->name, block_index.x, block_index.y, block_index.z,
         what);
  }

  unsigned lanes_;
  bool reversed_;
  bool has_wrong_layout_;
  std::vector<Registers> registers_;  // Of the warp that is running.
  const LoadedKernel* kernel_ = nullptr;
  void* const* arguments_ = nullptr;
  fiber scheduler_;
  std::vector<Thread> threads_;
};

}  // namespace

void check_launch(const LoadedKernel& kernel, const gpu::Grid& grid, int lanes) {
  const auto [x, y, z] = grid.blocks;
  if (std::min({x, y, z}) == 0 || x > INT32_MAX || std::max(y, z) > UINT16_MAX) {
    fail(ErrorCode::kInternal, "{} cannot have a grid of {} by {} by {}", kernel.name, x, y, z);
  }
  if (const unsigned limit = std::min(kernel.entry.thread_limit, 1024U);
      grid.threads == 0 || grid.threads % lanes != 0 || grid.threads > limit) {
    fail(ErrorCode::kInternal, "{} cannot have {} threads: it takes whole warps, and at most {}", kernel.name,
         grid.threads, limit);
  }
  if (kernel.entry.pointer_count * sizeof(void*) + kernel.entry.struct_bytes > 4096) {
    fail(ErrorCode::kInternal, "the arguments of {} take over 4 KiB", kernel.name);
  }
}

std::unique_ptr<Multiprocessor> make_multiprocessor(int lanes, bool reversed, bool has_wrong_layout) {
  return std::make_unique<Fibers>(lanes, reversed, has_wrong_layout);
}

}  // namespace traind::emulator

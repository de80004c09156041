#pragma once

// Which launches may pass each other. Touching one buffer is enough for a conflict, even in different slices.

#include "engine/passes/program.h"

namespace traind::gpu {

constexpr int64_t kSmallBytes = 1 << 20;  // Moving less takes less time than starting a kernel.

inline bool is_pass(const Launch& launch) { return launch.op == &kFused; }

bool reads(const Launch& launch, BufferId buffer);
bool writes(const Launch& launch, BufferId buffer);
bool conflict(const Launch& a, const Launch& b);
bool writes_only_temporaries(const Program& program, const Launch& launch);

// Whether the launch at `moved` has no conflict with those that lie strictly between it and `target`.
bool can_move(const Program& program, int moved, int target);

// The launches other than passes that lie strictly between two positions, counted up to `most`.
int layers_between(const Program& program, int first, int last, int most);

// Launches in their order, each once.
struct Users {
  std::vector<int> readers;
  std::vector<int> writers;
};

// By buffer.
std::vector<Users> find_users(const Program& program);

// A removed launch keeps its place, as a pass with nothing to do, until sweep().
void remove(Launch& launch);

// Deletes the stores that nothing reads, and the passes that have none left.
void sweep(Program& program);

}  // namespace traind::gpu

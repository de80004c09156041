#pragma once

#include <deque>

#include "engine/memory/plan.h"

namespace traind::recompute {

// The rematerialisation policy for a tensor in one pause: the gap between two launches that use it.
enum class Policy : uint8_t {
  kKept,
  kDropped,    // Recomputed when it is first needed, and kept from then on.
  kNested,     // Freed again after the first recomputation that passes through it, and kept from the second.
  kTransient,  // Recomputed each time that restoring another tensor needs it, and freed again.
};

using Policies = std::vector<Policy>;  // By pause.

struct Pause {
  int begin;  // The pause spans the tasks [begin, end).
  int end;
  int tensor;
  int64_t bytes;
  double least_cost;  // The cost of recomputing the tensor if all its inputs are in memory.
};

struct Outcome {
  std::vector<int64_t> live_bytes;  // By task: the peak while it runs, or while its inputs are recomputed.
  int64_t peak_bytes = 0;
  double extra_cost = 0;  // The cost of recomputation, as a fraction of the cost of the original program.
};

// Simulates a program's memory under rematerialisation. It models the large tensors and the launches that touch them,
// called tasks. Any choice of policies gives a valid program, and simulating one takes microseconds.
class Timeline {
 public:
  // `program` must outlive the timeline, and may not yet overwrite any buffer but state and all-reduce buckets.
  Timeline(const Program& program, const Target& target);

  // The pauses in which a tensor can be dropped.
  const std::vector<Pause>& pauses() const { return pauses_; }

  // The pauses of the tensors that are not kept, and that recomputing this pause's tensor brings back.
  std::vector<int> dropped_ancestors(const Policies& policies, int pause) const;

  // A lower bound on the peak, for any choice of policies.
  int64_t floor_bytes() const { return floor_bytes_; }

  // Simulates the program. The result is valid until the next call. If the extra cost passes `cost_limit`, the
  // simulation stops, and only `extra_cost` is meaningful.
  const Outcome& play(const Policies& policies, double cost_limit);

  // Returns the program with its recomputations inserted. Each is a whole launch, or the last step of a compound one,
  // and writes buffers of its own.
  Program realize(const Policies& policies);

 private:
  static constexpr int kNone = -1;

  struct Tensor {
    BufferId buffer;
    int64_t bytes;
    std::vector<int> writers;  // The tasks that write the tensor. A concat has several.
    std::vector<int> pauses;
    int restorable_until;  // The last launch before which its writers can be repeated.
  };
  struct Use {
    int tensor;
    bool written;
    int pause = kNone;  // The pause that follows this use.
    bool is_last = true;
  };
  struct Task {
    int launch;
    const Launch* work;  // That launch, or its last step.
    double cost;
    int64_t other_bytes;  // The live bytes of all buffers but the large tensors.
    std::vector<Use> uses;
    std::vector<std::pair<int, int>> overwrites;  // Pairs of uses, of which the second can reuse the first's memory.
  };

  // One live range of a tensor. Each recomputation starts another.
  struct Life {
    int tensor;
    int first_step;
    int last_step;
  };
  struct Step {
    int task;
    int serves;      // The task that this step is a recomputation for; `task` itself if it is none.
    int first_life;  // Where the live ranges of the task's uses start in step_lives_.
  };
  struct Presence {
    int life = kNone;  // The tensor's latest live range.
    bool resident = false;
    Policy policy = Policy::kTransient;
  };

  Task make_task(int index, const Launch& work, const Target& target) const;
  void add_task(Task task);
  void add_last_steps(const Target& target);
  void link_uses();
  void find_restorable_spans();

  bool schedule(const Policies& policies, double cost_limit);
  void restore(int tensor, int depth);
  void add_step(int task, int restored_tensor);
  int begin_life(int tensor);
  void measure();

  const Program& program_;
  std::vector<int> tensor_of_;  // By buffer.
  std::vector<Tensor> tensors_;
  std::vector<Task> tasks_;  // The program's own, and then last steps, which run only to restore a tensor.
  int own_tasks_ = 0;
  std::deque<Launch> last_steps_;
  std::vector<Pause> pauses_;
  int64_t floor_bytes_ = 0;

  // The remaining members are the state of the latest simulation.
  int current_task_ = 0;
  std::vector<Presence> presences_;  // By tensor.
  std::vector<int> restored_;        // The tensors that were restored for the current task.
  std::vector<Life> lives_;
  std::vector<Step> steps_;
  std::vector<int> step_lives_;
  std::vector<int64_t> changes_;  // By step: the change in live bytes.
  Outcome outcome_;
};

}  // namespace traind::recompute

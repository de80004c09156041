#pragma once

#include "engine/memory/plan.h"

namespace traind::recompute {

// What becomes of a tensor in the pause between two launches that use it.
enum class Fate : uint8_t {
  kKept,
  kDropped,  // Computed again when it is first needed, and kept from then on.
  kShunned,  // Computed again each time that restoring another tensor needs it.
};

using Fates = std::vector<Fate>;  // By pause.

struct Pause {
  int begin;  // The tasks that it spans.
  int end;
  int64_t bytes;
  double least_cost;  // Of restoring the tensor, if all its inputs are at hand.
};

struct Outcome {
  std::vector<int64_t> live_bytes;  // By task: the most while it runs, or while its inputs are restored.
  int64_t peak_bytes = 0;
  double extra_cost = 0;  // Over the cost of the program as it is.
};

// A program as its large tensors and the launches that touch them, called tasks. Any choice of fates gives a valid
// program, and playing one through takes microseconds.
class Timeline {
 public:
  // Nothing in `program` may be overwritten yet but state and buckets. It must outlive this.
  Timeline(const Program& program, const Target& target);

  // Those in which a tensor can be dropped.
  const std::vector<Pause>& pauses() const { return pauses_; }

  // No fates give a lower peak.
  int64_t floor_bytes() const { return floor_bytes_; }

  // Valid until the next call. Gives up once the extra cost passes `cost_limit`, and then tells nothing else.
  const Outcome& play(const Fates& fates, double cost_limit);

  // The program with its repeats: whole launches, which write buffers of their own.
  Program realize(const Fates& fates);

 private:
  static constexpr int kNone = -1;

  struct Tensor {
    BufferId buffer;
    int64_t bytes;
    std::vector<int> writers;  // Tasks. A concat has several.
    int restorable_until;      // The last launch before which its writers can be repeated.
  };
  struct Use {
    int tensor;
    bool written;
    int pause = kNone;  // The one that follows.
    bool is_last = true;
  };
  struct Task {
    int launch;
    double cost;
    int64_t other_bytes;  // What is alive beside the large tensors.
    std::vector<Use> uses;
    std::vector<std::pair<int, int>> overwrites;  // Of uses: the second can take the memory of the first.
  };

  // One life of a tensor in memory.
  struct Life {
    int tensor;
    int first_step;
    int last_step;
  };
  struct Step {
    int task;
    int serves;      // The task that it is, or is repeated for.
    int first_life;  // Where its uses' lives are in step_lives_.
  };
  struct Presence {
    int life = kNone;  // The latest.
    bool resident = false;
    bool stays = false;  // Whether it remains resident once it is restored.
  };

  void add_task(int launch, int64_t other_bytes, double cost);
  void link_uses();
  void find_restorable_spans();

  bool schedule(const Fates& fates, double cost_limit);
  void restore(int tensor, int depth);
  void add_step(int task, int restored_tensor);
  int begin_life(int tensor);
  void measure();

  const Program& program_;
  std::vector<int> tensor_of_;  // By buffer.
  std::vector<Tensor> tensors_;
  std::vector<Task> tasks_;
  std::vector<Pause> pauses_;
  int64_t floor_bytes_ = 0;

  // Of the latest play.
  int current_task_ = 0;
  std::vector<Presence> presences_;  // By tensor.
  std::vector<int> restored_;        // For the current task.
  std::vector<Life> lives_;
  std::vector<Step> steps_;
  std::vector<int> step_lives_;
  std::vector<int64_t> changes_;  // By step.
  Outcome outcome_;
};

}  // namespace traind::recompute

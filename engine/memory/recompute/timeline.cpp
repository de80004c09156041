#include "engine/memory/recompute/timeline.h"

#include <limits>
#include <utility>

#include "engine/memory/lifetimes.h"
#include "engine/memory/placement.h"
#include "engine/passes/compound.h"

namespace traind::recompute {
namespace {

// A tensor is large if it takes at least 1 / kLargeShare of the peak. Smaller tensors are never dropped.
constexpr int64_t kLargeShare = 2048;
// The 16-bit copies of weights are many, and cost little to make again.
constexpr int64_t kCopyShare = 16 * kLargeShare;
// Past this many dropped ancestors in a row, the next one is kept after all.
constexpr int kDeepestChain = 512;

bool is_cast_of_state(const Program& program, const Launch& launch) {
  return launch.inputs.size() == 1 && program.buffers[launch.inputs[0].buffer].kind == BufferKind::kState &&
         launch.outputs[0].dtype != launch.inputs[0].dtype;
}

}  // namespace

Timeline::Timeline(const Program& program, const Target& target)
    : program_(program), tensor_of_(program.buffers.size(), kNone) {
  std::vector<Request> others = requests_of(program);
  const int64_t peak_bytes = std::ranges::max(live_bytes_over_time(others));
  std::vector<int64_t> least_bytes(others.size(), peak_bytes / kLargeShare);
  for (const Launch& launch : program.launches) {
    if (is_cast_of_state(program, launch)) least_bytes[launch.outputs[0].buffer] = peak_bytes / kCopyShare;
  }
  for (BufferId buffer = 0; buffer < std::ssize(others); ++buffer) {
    if (program.buffers[buffer].kind != BufferKind::kTemporary || others[buffer].bytes < least_bytes[buffer]) continue;
    tensor_of_[buffer] = static_cast<int>(tensors_.size());
    tensors_.push_back({.buffer = buffer, .bytes = std::exchange(others[buffer].bytes, 0)});
  }

  std::vector<int64_t> other_bytes = live_bytes_over_time(others);
  other_bytes.resize(program.launches.size());
  double total_cost = 0;
  for (int index = 0; index < std::ssize(program.launches); ++index) {
    Task task = make_task(index, program.launches[index], target);
    total_cost += task.cost;
    task.other_bytes = other_bytes[index];
    if (!task.uses.empty()) add_task(std::move(task));
  }
  own_tasks_ = static_cast<int>(tasks_.size());
  add_last_steps(target);
  for (Task& task : tasks_) task.cost /= total_cost;
  find_restorable_spans();
  link_uses();
}

Timeline::Task Timeline::make_task(int index, const Launch& work, const Target& target) const {
  Task task{index, &work, work.flops() + target.flops_per_byte() * static_cast<double>(work.bytes())};
  const auto find_use = [&](BufferId buffer) {
    return static_cast<int>(std::ranges::find(task.uses, tensor_of_[buffer], &Use::tensor) - task.uses.begin());
  };
  const auto use = [&](BufferId buffer, bool written) {
    const int tensor = tensor_of_[buffer];
    if (tensor != kNone && find_use(buffer) == std::ssize(task.uses)) task.uses.push_back({tensor, written});
  };
  for (const View& view : work.outputs) use(view.buffer, true);
  if (work.workspace) use(*work.workspace, true);
  for (const View& view : work.inputs) use(view.buffer, false);

  for (const View& output : work.outputs) {
    for (const View& input : work.inputs) {
      if (tensor_of_[input.buffer] != kNone && can_overwrite(program_, work, input, output)) {
        task.overwrites.emplace_back(find_use(input.buffer), find_use(output.buffer));
      }
    }
  }
  return task;
}

void Timeline::add_task(Task task) {
  int64_t own_bytes = task.other_bytes;
  for (const Use& use : task.uses) {
    if (use.written) tensors_[use.tensor].writers.push_back(static_cast<int>(tasks_.size()));
    own_bytes += use.written && !task.overwrites.empty() ? 0 : tensors_[use.tensor].bytes;
  }
  floor_bytes_ = std::max(floor_bytes_, own_bytes);
  tasks_.push_back(std::move(task));
}

// An elementwise step gives the same bits alone. So the output of a layer norm is restored from its input, without the
// steps that made that.
void Timeline::add_last_steps(const Target& target) {
  for (int whole = 0; whole < own_tasks_; ++whole) {
    const Launch& launch = *tasks_[whole].work;
    const Compound* const compound = compound_of(launch);
    if (compound == nullptr) continue;
    Launch last = step_launch(launch, compound->steps.back());
    if (last.op != &kFused || last.outputs.size() != 1) continue;
    const BufferId output = last.outputs[0].buffer;
    const auto is_overwritten = [&](const View& input) {
      return input.buffer == output || input.buffer == launch.workspace;
    };
    const bool is_elementwise = last.get<FusedKernel>().stores[0].reduction == Reduction::kNone;
    if (!is_elementwise || tensor_of_[output] == kNone || std::ranges::any_of(last.inputs, is_overwritten)) continue;
    std::ranges::replace(tensors_[tensor_of_[output]].writers, whole, static_cast<int>(tasks_.size()));
    tasks_.push_back(make_task(tasks_[whole].launch, last_steps_.emplace_back(std::move(last)), target));
  }
}

// A launch can be recomputed until a state that it reads is written. One that writes state or an output runs only once.
void Timeline::find_restorable_spans() {
  const int launch_count = static_cast<int>(program_.launches.size());
  for (Tensor& tensor : tensors_) tensor.restorable_until = launch_count;
  std::vector<int> next_write(program_.buffers.size(), launch_count);
  for (int index = launch_count - 1; index >= 0; --index) {
    const Launch& launch = program_.launches[index];
    int until = launch_count;
    for (const View& view : launch.outputs) {
      next_write[view.buffer] = index;
      if (program_.buffers[view.buffer].kind != BufferKind::kTemporary) until = kNone;
    }
    for (const View& view : launch.inputs) {
      if (program_.buffers[view.buffer].kind == BufferKind::kState) until = std::min(until, next_write[view.buffer]);
      // A concat that is read while it grows may depend on itself. So does a bucket: no collective is repeated.
      const int tensor = tensor_of_[view.buffer];
      if (tensor != kNone && next_write[view.buffer] < launch_count) tensors_[tensor].restorable_until = kNone;
    }
    for (const View& view : launch.outputs) {
      if (const int tensor = tensor_of_[view.buffer]; tensor != kNone) {
        tensors_[tensor].restorable_until = std::min(tensors_[tensor].restorable_until, until);
      }
    }
  }
}

void Timeline::link_uses() {
  std::vector<std::pair<int, Use*>> latest(tensors_.size());
  for (int index = 0; index < own_tasks_; ++index) {
    for (Use& use : tasks_[index].uses) {
      const auto [earlier_task, earlier] = std::exchange(latest[use.tensor], {index, &use});
      if (earlier == nullptr) continue;
      earlier->is_last = false;
      if (!use.written && earlier_task + 1 < index && tasks_[index].launch <= tensors_[use.tensor].restorable_until) {
        earlier->pause = static_cast<int>(pauses_.size());
        tensors_[use.tensor].pauses.push_back(earlier->pause);
        Pause& pause = pauses_.emplace_back(Pause{earlier_task + 1, index, use.tensor, tensors_[use.tensor].bytes, 0});
        for (const int writer : tensors_[use.tensor].writers) pause.least_cost += tasks_[writer].cost;
      }
    }
  }
}

std::vector<int> Timeline::dropped_ancestors(const Policies& policies, int pause) const {
  const int now = pauses_[pause].begin;
  std::vector<int> found;
  std::vector<bool> is_seen(tensors_.size());
  is_seen[pauses_[pause].tensor] = true;
  for (std::vector<int> open{pauses_[pause].tensor}; !open.empty();) {
    const Tensor& tensor = tensors_[open.back()];
    open.pop_back();
    for (const int writer : tensor.writers) {
      for (const Use& use : tasks_[writer].uses) {
        if (is_seen[use.tensor]) continue;
        is_seen[use.tensor] = true;
        const std::vector<int>& own = tensors_[use.tensor].pauses;
        const auto current = std::ranges::find_if(own, [&](int each) { return pauses_[each].end > now; });
        if (current != own.end() && policies[*current] == Policy::kKept) continue;
        if (current != own.end()) found.push_back(*current);
        open.push_back(use.tensor);
      }
    }
  }
  return found;
}

const Outcome& Timeline::play(const Policies& policies, double cost_limit) {
  if (schedule(policies, cost_limit)) measure();
  return outcome_;
}

bool Timeline::schedule(const Policies& policies, double cost_limit) {
  presences_.assign(tensors_.size(), {});
  lives_.clear();
  steps_.clear();
  step_lives_.clear();
  outcome_.extra_cost = 0;
  for (current_task_ = 0; current_task_ < own_tasks_; ++current_task_) {
    const Task& task = tasks_[current_task_];
    restored_.clear();
    for (const Use& use : task.uses) {
      if (!use.written && !presences_[use.tensor].resident) restore(use.tensor, 0);
    }
    if (outcome_.extra_cost > cost_limit) return false;
    add_step(current_task_, kNone);

    for (const int tensor : restored_) {
      Presence& presence = presences_[tensor];
      presence.resident = presence.policy < Policy::kNested;
      if (presence.policy == Policy::kNested) presence.policy = Policy::kDropped;
    }
    for (const Use& use : task.uses) {
      const Policy policy = use.is_last ? Policy::kTransient : use.pause == kNone ? Policy::kKept : policies[use.pause];
      presences_[use.tensor].resident = policy == Policy::kKept;
      presences_[use.tensor].policy = policy;
    }
  }
  return true;
}

// Recomputes a tensor. If that is not possible, its previous live range is extended instead.
void Timeline::restore(int tensor, int depth) {
  if (tasks_[current_task_].launch <= tensors_[tensor].restorable_until && depth < kDeepestChain) {
    const std::vector<int>& writers = tensors_[tensor].writers;
    for (const int writer : writers) {
      for (const Use& use : tasks_[writer].uses) {
        if (!use.written && !presences_[use.tensor].resident) restore(use.tensor, depth + 1);
      }
    }
    presences_[tensor].life = begin_life(tensor);
    for (const int writer : writers) {
      add_step(writer, tensor);
      outcome_.extra_cost += tasks_[writer].cost;
    }
  }
  presences_[tensor].resident = true;
  restored_.push_back(tensor);
}

// A recomputation also restores any other missing outputs that it writes whole. The rest are discarded.
void Timeline::add_step(int task, int restored_tensor) {
  const int step = static_cast<int>(steps_.size());
  steps_.push_back({task, current_task_, static_cast<int>(step_lives_.size())});
  for (const Use& use : tasks_[task].uses) {
    Presence& presence = presences_[use.tensor];
    int life = presence.life;
    if (life == kNone) {
      life = presence.life = begin_life(use.tensor);
    } else if (use.written && restored_tensor != kNone && use.tensor != restored_tensor) {
      life = begin_life(use.tensor);
      if (!presence.resident && tensors_[use.tensor].writers.size() == 1) {
        presence.life = life;
        presence.resident = true;
        restored_.push_back(use.tensor);
      }
    }
    lives_[life].first_step = std::min(lives_[life].first_step, step);
    lives_[life].last_step = step;
    step_lives_.push_back(life);
  }
}

int Timeline::begin_life(int tensor) {
  lives_.push_back({tensor, std::numeric_limits<int>::max(), kNone});
  return static_cast<int>(lives_.size()) - 1;
}

void Timeline::measure() {
  changes_.assign(steps_.size() + 1, 0);
  for (const Life& life : lives_) {
    changes_[life.first_step] += tensors_[life.tensor].bytes;
    changes_[life.last_step + 1] -= tensors_[life.tensor].bytes;
  }
  outcome_.live_bytes.assign(own_tasks_, 0);
  outcome_.peak_bytes = 0;
  int64_t live = 0;
  for (int index = 0; index < std::ssize(steps_); ++index) {
    const Step& step = steps_[index];
    live += changes_[index];
    int64_t needed = live + tasks_[step.serves].other_bytes;
    int last_output = kNone;
    for (const auto& [input, output] : tasks_[step.task].overwrites) {
      Life& overwritten = lives_[step_lives_[step.first_life + input]];
      if (overwritten.last_step != index || output == last_output) continue;
      needed -= tensors_[overwritten.tensor].bytes;
      overwritten.last_step = kNone;
      last_output = output;
    }
    outcome_.live_bytes[step.serves] = std::max(outcome_.live_bytes[step.serves], needed);
    outcome_.peak_bytes = std::max(outcome_.peak_bytes, needed);
  }
}

Program Timeline::realize(const Policies& policies) {
  schedule(policies, std::numeric_limits<double>::infinity());
  Program result{.buffers = program_.buffers};
  std::vector<BufferId> buffer_of_life;
  std::vector<bool> has_lived(tensors_.size());
  for (const Life& life : lives_) {
    const BufferId first = tensors_[life.tensor].buffer;
    buffer_of_life.push_back(has_lived[life.tensor] ? result.add_buffer(program_.buffers[first]) : first);
    has_lived[life.tensor] = true;
  }

  auto next = program_.launches.begin();
  for (const Step& step : steps_) {
    const Task& task = tasks_[step.task];
    const bool is_repeat = step.task != step.serves;
    const auto served = program_.launches.begin() + tasks_[step.serves].launch;
    result.launches.insert(result.launches.end(), next, served);
    next = is_repeat ? served : served + 1;

    const auto relocate = [&](BufferId& buffer, bool written) {
      if (tensor_of_[buffer] != kNone) {
        const auto use = std::ranges::find(task.uses, tensor_of_[buffer], &Use::tensor) - task.uses.begin();
        buffer = buffer_of_life[step_lives_[step.first_life + use]];
      } else if (written && is_repeat) {
        buffer = result.add_buffer(program_.buffers[buffer]);
      }
    };
    Launch& launch = result.launches.emplace_back(*task.work);
    for (View& view : launch.inputs) relocate(view.buffer, false);
    for (View& view : launch.outputs) relocate(view.buffer, true);
    if (launch.workspace) relocate(*launch.workspace, true);
  }
  result.launches.insert(result.launches.end(), next, program_.launches.end());
  return result;
}

}  // namespace traind::recompute

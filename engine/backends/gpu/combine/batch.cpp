// A small pass waits until something needs it. Then all that are ready run together, with any later ones that could
// already run.

#include <unordered_set>
#include <utility>

#include "engine/backends/gpu/combine/combine.h"
#include "engine/backends/gpu/combine/dependencies.h"
#include "engine/backends/gpu/fused/kernels.h"
#include "engine/memory/placement.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr size_t kMostWaiting = 32;  // About as many as a kernel has parameters for.
constexpr int kLookahead = 256;

// The buffers that some launches touch. Two that only write one temporary have different slices of it.
class Touched {
 public:
  explicit Touched(const Program& program) : program_(program) {}

  void add(const Launch& launch) {
    for (const View& view : launch.inputs) read_.insert(view.buffer);
    for (const View& view : launch.outputs) written_.insert(view.buffer);
  }

  bool conflicts_with(const Launch& launch) const {
    const auto is_written = [&](const View& view) { return written_.contains(view.buffer); };
    const auto is_touched = [&](const View& view) {
      return read_.contains(view.buffer) ||
             (is_written(view) && program_.buffers[view.buffer].kind != BufferKind::kTemporary);
    };
    return std::ranges::any_of(launch.inputs, is_written) || std::ranges::any_of(launch.outputs, is_touched);
  }

 private:
  const Program& program_;
  std::unordered_set<BufferId> read_;
  std::unordered_set<BufferId> written_;
};

class Batcher {
 public:
  Batcher(Program& program, const DeviceInfo& device) : program_(program), launches_(program.launches) {
    std::vector<Request> requests = requests_of(program);
    for (Request& request : requests) request.bytes = round_up(request.bytes, kAlignment);
    live_bytes_ = live_bytes_over_time(requests);
    live_bytes_.resize(launches_.size());
    peak_bytes_ = std::ranges::max(live_bytes_);
    for (const Launch& launch : launches_) {
      Item& item = items_.emplace_back();
      if (is_small(launch)) item.parameter_bytes = batch_parameter_bytes(launch, device);
      for (const auto* views : {&launch.inputs, &launch.outputs}) {
        for (const View& view : *views) item.held_bytes += is_state(view) ? 0 : requests[view.buffer].bytes;
      }
    }
  }

  std::vector<Launch> run() && {
    const int count = static_cast<int>(launches_.size());
    for (int index = 0; index < count; ++index) {
      while (!waiting_.empty() && must_flush_before(index)) flush(index);
      if (std::exchange(items_[index].is_taken, true)) continue;
      if (items_[index].parameter_bytes) {
        waiting_.push_back(index);
      } else {
        result_.push_back(std::move(launches_[index]));
      }
    }
    while (!waiting_.empty()) flush(count);
    return std::move(result_);
  }

 private:
  struct Item {
    std::optional<int64_t> parameter_bytes;  // Set if it can be in a batch.
    int64_t held_bytes = 0;                  // The most that moving it adds to the arena, wherever it passes.
    bool is_taken = false;
  };

  bool is_state(const View& view) const { return program_.buffers[view.buffer].kind == BufferKind::kState; }

  // A pass over a whole weight, such as an update or a cast, counts as small whatever its size.
  bool is_small(const Launch& launch) const {
    if (!is_pass(launch) || launch.workspace) return false;
    const auto is_weight = [&](const View& view) {
      return is_state(view) && view.layout.shape.count() == launch.get<FusedKernel>().domain.count();
    };
    return launch.bytes() < kSmallBytes || std::ranges::any_of(launch.inputs, is_weight);
  }

  int64_t waiting_bytes() const {
    int64_t total = 0;
    for (const int index : waiting_) total += items_[index].held_bytes;
    return total;
  }

  bool must_flush_before(int index) const {
    if (waiting_.size() >= kMostWaiting || live_bytes_[index] + waiting_bytes() > peak_bytes_) return true;
    if (items_[index].is_taken || items_[index].parameter_bytes) return false;
    return std::ranges::any_of(waiting_, [&](int each) { return conflict(launches_[each], launches_[index]); });
  }

  // Emits one batch, before the launch at `next`.
  void flush(int next) {
    std::vector<Launch> members;
    Touched earlier(program_);
    int64_t room = kBatchParameterBytes;
    const auto try_to_take = [&](int index) {
      const std::optional<int64_t>& bytes = items_[index].parameter_bytes;
      if (!bytes || (*bytes > room && !members.empty()) || earlier.conflicts_with(launches_[index])) return false;
      room -= *bytes;
      members.push_back(launches_[index]);
      return true;
    };

    // What stays waiting is held beside what is taken early.
    int64_t spare_bytes = peak_bytes_ - live_bytes_[next - 1] - waiting_bytes();
    std::erase_if(waiting_, [&](int index) {
      const bool is_taken = try_to_take(index);
      earlier.add(launches_[index]);
      return is_taken;
    });
    for (int index = next; index < std::min<int64_t>(next + kLookahead, std::ssize(launches_)); ++index) {
      Item& item = items_[index];
      if (!item.is_taken) {
        item.is_taken = item.held_bytes <= std::max<int64_t>(spare_bytes, 0) && try_to_take(index);
        earlier.add(launches_[index]);
        if (item.is_taken) {
          spare_bytes -= item.held_bytes;
          for (int passed = next - 1; passed < index; ++passed) live_bytes_[passed] += item.held_bytes;
        }
      }
      spare_bytes = std::min(spare_bytes, peak_bytes_ - live_bytes_[index]);
    }

    if (members.size() == 1) return result_.push_back(std::move(members.front()));
    const bool has_one_label =
        std::ranges::count(members, members.front().label, &Launch::label) == std::ssize(members);
    Launch& batch = result_.emplace_back(make_compound(kFusedBatch, std::move(members), program_));
    if (!has_one_label) batch.label = "several";
  }

  const Program& program_;
  std::vector<Launch>& launches_;
  std::vector<Item> items_;          // By launch, as is the next.
  std::vector<int64_t> live_bytes_;  // With what was taken early.
  int64_t peak_bytes_ = 0;
  std::vector<int> waiting_;
  std::vector<Launch> result_;
};

}  // namespace

void batch_small_passes(Program& program, const DeviceInfo& device) {
  if (!program.launches.empty()) program.launches = Batcher(program, device).run();
}

}  // namespace traind::gpu

#include "engine/memory/checker.h"

#include <deque>

#include "base/error.h"
#include "engine/memory/footprint.h"
#include "engine/memory/placement.h"
#include "engine/ops/collective.h"
#include "engine/passes/compound.h"

namespace traind {
namespace {

constexpr BufferId kNone = -1;

struct Access {
  const View* view;
  Footprint bytes;  // In the arena or, for state, in its own buffer.
};

class Replay {
 public:
  explicit Replay(const ProgramPlan& plan) : plan_(plan), buffers_(plan.program.buffers), contents_(buffers_.size()) {}

  void run() {
    if (plan_.offsets.size() != buffers_.size()) reject("it has {} offsets", plan_.offsets.size());
    for (const BufferId port : ports(BufferKind::kInput, BufferKind::kSlot)) {
      move_in(port);
      contents_[port].written.add(whole(port));
    }
    for (const BufferId port : ports(BufferKind::kInput, BufferKind::kSlot)) expect_written(port, whole(port));
    for (const Launch& launch : plan_.program.launches) {
      launch_ = &launch;
      launch.op->kind == OpKind::kCollective ? replay_collective(launch) : replay(launch);
    }
    launch_ = nullptr;
    if (!in_flight_.empty()) reject("the sum of {} is not finished", name(in_flight_.front()));
    for (const BufferId port : ports(BufferKind::kOutput, BufferKind::kSlot)) expect_written(port, whole(port));
  }

 private:
  struct Content {
    Coverage written;
    bool is_resident = false;
    BufferId evicted_by = kNone;
    bool was_summed = false;
  };

  void replay(const Launch& launch) {
    const std::vector<Access> reads = accesses(launch.inputs);
    std::vector<Access> writes = accesses(launch.outputs);
    const size_t results = writes.size();
    View scratch;
    if (launch.workspace) {
      scratch = {*launch.workspace, DType::kU8, Layout::dense({buffer(*launch.workspace).bytes})};
      writes.push_back(access(scratch));
    }

    for (const auto& [view, bytes] : reads) {
      if (!is_state(view->buffer)) expect_written(view->buffer, bytes);
    }
    for (auto write = writes.begin(); write != writes.end(); ++write) {
      for (const Access& read : reads) {
        if (collide(*write, read) && !is_in_place(launch, *write, read)) {
          reject("it writes {} while it reads {} there", name(write->view->buffer), name(read.view->buffer));
        }
      }
      for (auto other = writes.begin(); other != write; ++other) {
        if (collide(*write, *other)) {
          reject("it writes {} and {} to the same bytes", name(other->view->buffer), name(write->view->buffer));
        }
      }
    }
    for (size_t index = 0; index < writes.size(); ++index) {
      const BufferId id = writes[index].view->buffer;
      if (is_state(id)) continue;
      move_in(id);
      if (index < results) {
        contents_[id].written.add(writes[index].bytes);
        contents_[id].was_summed = false;
      } else {
        contents_[id].written = {};
      }
    }
  }

  // From the start of an all-reduce to its finish, nothing else may touch its bucket.
  void replay_collective(const Launch& launch) {
    const BufferId bucket = launch.inputs[0].buffer;
    if (launch.outputs != launch.inputs || buffer(bucket).kind != BufferKind::kTemporary) {
      reject("it does not work in place on a temporary");
    }
    if (launch.op == &kFinishSum) {
      if (in_flight_.empty() || in_flight_.front() != bucket) reject("{} is not the oldest sum", name(bucket));
      in_flight_.pop_front();
      return;
    }
    expect_written(bucket, access(launch.inputs[0]).bytes);
    if (std::exchange(contents_[bucket].was_summed, true)) reject("{} is summed twice", name(bucket));
    if (in_flight_.size() == kSumsInFlight) reject("over {} sums are under way", kSumsInFlight);
    in_flight_.push_back(bucket);
  }

  void expect_not_in_flight(BufferId id) const {
    if (std::ranges::count(in_flight_, id) > 0) reject("it touches the bytes of {} while they are summed", name(id));
  }

  // Evicts every buffer that is in the way.
  void move_in(BufferId id) {
    if (contents_[id].is_resident || buffers_[id].bytes == 0) return;
    const int64_t begin = plan_.offsets[id];
    const int64_t end = begin + buffers_[id].bytes;
    if (begin < 0 || begin % kAlignment != 0 || end > plan_.arena_bytes) {
      reject("{} is at [{}, {}), which is no aligned part of an arena of {}", name(id), begin, end, plan_.arena_bytes);
    }
    for (auto entry = residents_.lower_bound(end); entry != residents_.begin();) {
      const auto [offset, other] = *--entry;
      if (offset + buffers_[other].bytes <= begin) break;
      expect_not_in_flight(other);
      contents_[other] = {.evicted_by = id};
      entry = residents_.erase(entry);
    }
    residents_.emplace(begin, id);
    contents_[id].is_resident = true;
  }

  void expect_written(BufferId id, const Footprint& bytes) const {
    const Content& content = contents_[id];
    if (bytes.run_bytes == 0 || content.written.contains(bytes)) return;
    if (content.evicted_by != kNone) reject("{} is needed after {} took its place", name(id), name(content.evicted_by));
    reject("{} is needed before {} was written", name(id), content.written.empty() ? "it" : "all of it");
  }

  bool collide(const Access& write, const Access& other) const {
    const BufferId a = write.view->buffer;
    const BufferId b = other.view->buffer;
    return (a == b || (!is_state(a) && !is_state(b))) && write.bytes.intersects(other.bytes);
  }

  static bool is_in_place(const Launch& launch, const Access& write, const Access& read) {
    const auto output = std::ranges::find(launch.outputs, write.view, [](const View& view) { return &view; });
    if (write.bytes.begin != read.bytes.begin || output == launch.outputs.end()) return false;
    const auto written = static_cast<int>(output - launch.outputs.begin());
    const Compound* const compound = compound_of(launch);
    if (compound == nullptr) return stores_where_it_reads(launch, written, *read.view);

    // The step that first writes the bytes must be the only one to read them, or follow one that has the same rows.
    const Argument to{Argument::kOutput, written};
    const Argument from{Argument::kInput, static_cast<int>(read.view - launch.inputs.data())};
    const Step& writer = *std::ranges::find_if(
        compound->steps, [&](const Step& step) { return std::ranges::count(step.outputs, to) > 0; });
    const auto own = static_cast<int>(std::ranges::find(writer.outputs, to) - writer.outputs.begin());
    return std::ranges::all_of(compound->steps, [&](const Step& step) {
      const auto found = std::ranges::find(step.inputs, from);
      if (found == step.inputs.end()) return true;
      return (&step == &writer || (launch.op == &kFusedRows && &step < &writer)) &&
             stores_where_it_reads(writer.launch, own, step.launch.inputs[found - step.inputs.begin()]);
    });
  }

  static bool stores_where_it_reads(const Launch& launch, int output, const View& read) {
    if (launch.op != &kFused) return false;
    const auto& [domain, instructions, stores] = launch.get<FusedKernel>();
    const auto stores_elements = [&](const Store& store) {
      return store.output == output && store.reduction == Reduction::kNone;
    };
    const View& write = launch.outputs[output];
    return std::ranges::any_of(stores, stores_elements) && size_of(write.dtype) == size_of(read.dtype) &&
           write.layout.strides_over(domain) == read.layout.strides_over(domain);
  }

  std::vector<Access> accesses(const std::vector<View>& views) const {
    std::vector<Access> result;
    for (const View& view : views) {
      if (view.layout.shape.count() > 0) result.push_back(access(view));
    }
    return result;
  }

  Access access(const View& view) const {
    if (buffer(view.buffer).kind == BufferKind::kSlot) reject("it uses the slot {}", name(view.buffer));
    expect_not_in_flight(view.buffer);
    const Footprint all = whole(view.buffer);
    Footprint bytes = Footprint::of(view, all.begin);
    if (bytes.begin < all.begin || bytes.end() > all.end()) {
      reject("a view spans bytes [{}, {}) of {}, which has {}", bytes.begin - all.begin, bytes.end() - all.begin,
             name(view.buffer), all.run_bytes);
    }
    return {&view, std::move(bytes)};
  }

  std::vector<BufferId> ports(BufferKind kind, BufferKind other_kind) const {
    std::vector<BufferId> result;
    for (BufferId id = 0; id < std::ssize(buffers_); ++id) {
      if (buffers_[id].kind == kind || buffers_[id].kind == other_kind) result.push_back(id);
    }
    return result;
  }

  const Buffer& buffer(BufferId id) const {
    if (id < 0 || id >= std::ssize(buffers_)) reject("there is no buffer b{}", id);
    return buffers_[id];
  }

  Footprint whole(BufferId id) const { return {is_state(id) ? 0 : plan_.offsets[id], buffers_[id].bytes}; }
  bool is_state(BufferId id) const { return buffers_[id].kind == BufferKind::kState; }
  std::string name(BufferId id) const { return fmt::format("b{} ({})", id, buffers_[id].name); }

  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) const {
    const std::string where = launch_ == nullptr
                                  ? "between runs"
                                  : fmt::format("at launch {} ({} of {})", launch_ - plan_.program.launches.data(),
                                                launch_->op->name, launch_->label);
    fail(ErrorCode::kInternal, "the memory plan is wrong {}: {}", where,
         fmt::format(format, std::forward<Args>(args)...));
  }

  const ProgramPlan& plan_;
  const std::vector<Buffer>& buffers_;
  std::vector<Content> contents_;          // By buffer.
  std::map<int64_t, BufferId> residents_;  // The buffers in the arena, by offset. They never overlap.
  std::deque<BufferId> in_flight_;         // The buckets whose all-reduces are in flight, oldest first.
  const Launch* launch_ = nullptr;
};

}  // namespace

void check_plan(const ProgramPlan& plan) { Replay(plan).run(); }

}  // namespace traind

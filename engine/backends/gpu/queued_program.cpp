#include "engine/backends/gpu/queued_program.h"

#include <utility>

#include "engine/runtime/allocator.h"

namespace traind::gpu {
namespace {

class QueuedProgram final : public LoadedProgram {
 public:
  QueuedProgram(Driver& driver, const ProgramPlan& plan, std::vector<BoundInput> inputs,
                std::vector<BoundOutput> outputs, Work compute, const LoadedProgram*& last_user)
      : driver_(driver),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        compute_(std::move(compute)),
        last_user_(last_user),
        peak_live_bytes_(plan.peak_live_bytes()),
        uploaded_(inputs_.size()),
        staging_(driver.allocate_pinned(std::max<int64_t>(plan.staging_bytes, 1))) {
    for (auto& event : uploaded_) event = driver.make_event();
    for (auto& event : finished_) event = driver.make_event();
  }

  void write(int input, std::span<const std::byte> bytes) override {
    // Another program's tensors may lie where these slots do, so after one they are free only when it has finished.
    if (std::exchange(last_user_, this) != this) slots_free_->record(Stream::kCompute);
    const BoundInput& port = inputs_[input];
    std::byte* const staged = staging_.get() + port.staging_offset;
    uploaded_[input]->wait();
    std::ranges::copy(bytes, staged);
    slots_free_->hold(Stream::kCopy);
    driver_.copy(Stream::kCopy, staged, port.slot, port.bytes);
    uploaded_[input]->record(Stream::kCopy);
  }

  void run(int turn, Allocator& allocator) override {
    last_user_ = this;
    for (size_t input = 0; input < inputs_.size(); ++input) {
      uploaded_[input]->hold(Stream::kCompute);
      driver_.copy(Stream::kCompute, inputs_[input].slot, inputs_[input].address, inputs_[input].bytes);
    }
    slots_free_->record(Stream::kCompute);
    compute_();
    for (const BoundOutput& output : outputs_) {
      driver_.copy(Stream::kCompute, output.address, staging_.get() + output.staging_offsets[turn], output.bytes);
    }
    finished_[turn]->record(Stream::kCompute);

    // The host cannot tell how far the device has come, so only the peak is counted.
    allocator.count_tensors(peak_live_bytes_);
    allocator.count_tensors(-peak_live_bytes_);
  }

  void read(int turn, int output, std::span<std::byte> bytes) override {
    finished_[turn]->wait();
    std::copy_n(staging_.get() + outputs_[output].staging_offsets[turn], bytes.size(), bytes.data());
  }

 private:
  Driver& driver_;
  std::vector<BoundInput> inputs_;
  std::vector<BoundOutput> outputs_;
  Work compute_;
  const LoadedProgram*& last_user_;
  int64_t peak_live_bytes_;

  std::vector<std::unique_ptr<Event>> uploaded_;  // By input.
  std::unique_ptr<Event> slots_free_ = driver_.make_event();
  std::array<std::unique_ptr<Event>, kRunsKept> finished_;

  // Last, so that it goes first: freeing it waits for the queued work, which needs the kernels in compute_.
  DeviceMemory staging_;
};

}  // namespace

Work record(Driver& driver, bool capture, Work work) {
  if (!capture) return work;
  const std::shared_ptr<CapturedGraph> graph = driver.capture(work);
  // The work stays too, as it owns the kernels that the graph launches.
  return [work = std::move(work), graph] { graph->replay(); };
}

std::unique_ptr<LoadedProgram> make_queued_program(Driver& driver, const ProgramPlan& plan,
                                                   std::vector<BoundInput> inputs, std::vector<BoundOutput> outputs,
                                                   Work compute, const LoadedProgram*& last_user) {
  return std::make_unique<QueuedProgram>(driver, plan, std::move(inputs), std::move(outputs), std::move(compute),
                                         last_user);
}

}  // namespace traind::gpu

#include "engine/backends/gpu/queued_program.h"

#include <utility>

#include "engine/runtime/allocator.h"

namespace traind::gpu {
namespace {

class QueuedProgram final : public LoadedProgram {
 public:
  QueuedProgram(Driver& driver, const ProgramPlan& plan, Binding binding, std::vector<std::shared_ptr<Kernel>> kernels,
                Recorder& recorder, const LoadedProgram*& last_user, const std::unique_ptr<Exchange>& exchange)
      : driver_(driver),
        inputs_(std::move(binding.inputs)),
        outputs_(std::move(binding.outputs)),
        addresses_(std::move(binding.launches)),
        kernels_(std::move(kernels)),
        last_user_(last_user),
        exchange_(exchange),
        peak_live_bytes_(plan.peak_live_bytes()),
        uploaded_(inputs_.size()),
        staging_(driver.allocate_pinned(std::max<int64_t>(plan.staging_bytes, 1))) {
    record_parts(plan.program, recorder);
    for (auto& event : uploaded_) event = driver.make_event();
    for (auto& event : finished_) event = driver.make_event();
  }

  void write(int input, std::span<const std::byte> bytes) override {
    std::byte* const staged = staging_.get() + inputs_[input].staging_offset;
    uploaded_[input]->wait();
    std::ranges::copy(bytes, staged);
    write_pinned(input, {staged, bytes.size()});
  }

  void write_pinned(int input, std::span<const std::byte> bytes) override {
    // Another program's tensors may overlap these slots, so after a switch of programs, uploads wait for its work.
    if (std::exchange(last_user_, this) != this) slots_free_->record(Stream::kCompute);
    slots_free_->hold(Stream::kCopy);
    driver_.copy(Stream::kCopy, bytes.data(), inputs_[input].slot, inputs_[input].bytes);
    uploaded_[input]->record(Stream::kCopy);
  }

  void wait_for_uploads() override {
    for (const auto& event : uploaded_) event->wait();
  }

  void run(int turn, Allocator& allocator, std::span<double> seconds) override {
    last_user_ = this;
    for (size_t input = 0; input < inputs_.size(); ++input) {
      uploaded_[input]->hold(Stream::kCompute);
      driver_.copy(Stream::kCompute, inputs_[input].slot, inputs_[input].address, inputs_[input].bytes);
    }
    slots_free_->record(Stream::kCompute);
    if (seconds.empty()) {
      for (const Work& part : parts_) part();
    } else {
      launch_timed(seconds);
    }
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
    if (exchange_) exchange_->check();
    std::copy_n(staging_.get() + outputs_[output].staging_offsets[turn], bytes.size(), bytes.data());
  }

 private:
  void record_parts(const Program& program, Recorder& recorder) {
    const auto is_collective = [&](size_t launch) { return program.launches[launch].op->kind == OpKind::kCollective; };
    for (size_t begin = 0, end = 0; begin < kernels_.size(); begin = end) {
      for (; end < kernels_.size() && is_collective(end) == is_collective(begin); ++end) {
        if (is_collective(end)) kernels_[end] = make_collective(program.launches[end], exchange_);
      }
      const Work part = [this, begin, end] {
        for (size_t launch = begin; launch < end; ++launch) kernels_[launch]->run(addresses_[launch]);
      };
      parts_.push_back(is_collective(begin) ? part : recorder.record(part));
    }
  }

  void launch_timed(std::span<double> seconds) {
    std::vector<std::unique_ptr<Event>> marks(kernels_.size() + 1);
    for (auto& mark : marks) mark = driver_.make_event();
    marks[0]->record(Stream::kCompute);
    for (size_t launch = 0; launch < kernels_.size(); ++launch) {
      kernels_[launch]->run(addresses_[launch]);
      marks[launch + 1]->record(Stream::kCompute);
    }
    for (auto& mark : marks) mark->wait();
    for (size_t launch = 0; launch < kernels_.size(); ++launch) {
      seconds[launch] = marks[launch + 1]->seconds_since(*marks[launch]);
    }
  }

  Driver& driver_;
  std::vector<BoundInput> inputs_;
  std::vector<BoundOutput> outputs_;
  std::vector<Addresses> addresses_;
  std::vector<std::shared_ptr<Kernel>> kernels_;
  std::vector<Work> parts_;
  const LoadedProgram*& last_user_;
  const std::unique_ptr<Exchange>& exchange_;
  int64_t peak_live_bytes_;

  std::vector<std::unique_ptr<Event>> uploaded_;  // By input.
  std::unique_ptr<Event> slots_free_ = driver_.make_event();
  std::array<std::unique_ptr<Event>, kRunsKept> finished_;

  // Declared last so that it is destroyed first: freeing it waits for the queued work, which needs the kernels.
  DeviceMemory staging_;
};

}  // namespace

std::unique_ptr<LoadedProgram> make_queued_program(Driver& driver, const ProgramPlan& plan, Binding binding,
                                                   std::vector<std::shared_ptr<Kernel>> kernels, Recorder& recorder,
                                                   const LoadedProgram*& last_user,
                                                   const std::unique_ptr<Exchange>& exchange) {
  return std::make_unique<QueuedProgram>(driver, plan, std::move(binding), std::move(kernels), recorder, last_user,
                                         exchange);
}

}  // namespace traind::gpu

#include "engine/conformance/trial.h"

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/memory/lifetimes.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/passes/autodiff.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/elements.h"

namespace traind::conformance {
namespace {

constexpr std::byte kPoison{0xff};  // A NaN in every floating-point type.

std::string input_name(size_t index) { return fmt::format("input {}", index); }

void check_guards(const ProgramPlan& plan, std::vector<std::byte> arena) {
  const std::vector<Lifetime> lifetimes = find_lifetimes(plan.program);
  for (size_t buffer = 0; buffer < lifetimes.size(); ++buffer) {
    if (lifetimes[buffer].empty()) continue;
    std::fill_n(&arena[plan.offsets[buffer]], plan.program.buffers[buffer].bytes, kPoison);
  }
  const auto stray = std::ranges::find_if(arena, [](std::byte byte) { return byte != kPoison; });
  if (stray != arena.end()) {
    fail(ErrorCode::kInternal, "byte {} of the arena, which is in no buffer, was written by\n{}", stray - arena.begin(),
         to_string(plan.program));
  }
}

// Passes everything on to a back end, and keeps the addresses of the launches that it last loaded.
class AddressRecorder final : public Backend {
 public:
  explicit AddressRecorder(Backend& backend) : backend_(backend) {}

  const Addresses& addresses(size_t launch) const { return launches_[launch]; }

  std::unique_ptr<LoadedProgram> load(const ProgramPlan& plan, Binding binding) override {
    launches_ = binding.launches;
    return backend_.load(plan, std::move(binding));
  }

  int64_t workspace_bytes(const Launch& launch) const override { return backend_.workspace_bytes(launch); }
  bool stages_inputs() const override { return backend_.stages_inputs(); }
  double flops_per_byte() const override { return backend_.flops_per_byte(); }
  void combine(Program& program) const override { backend_.combine(program); }
  void batch(Program& program) const override { backend_.batch(program); }
  std::unique_ptr<Kernel> compile(const Launch& launch) override { return backend_.compile(launch); }
  void join(Ranks& ranks) override { backend_.join(ranks); }
  bool isolates_tensors() const override { return backend_.isolates_tensors(); }
  DeviceMemory allocate(int64_t bytes) override { return backend_.allocate(bytes); }
  void upload(std::span<const std::byte> from, std::byte* to) override { backend_.upload(from, to); }
  void download(const std::byte* from, std::span<std::byte> to) override { backend_.download(from, to); }

 private:
  Backend& backend_;
  std::vector<Addresses> launches_;
};

}  // namespace

Value Builder::input(const Shape& shape, double least, double most) {
  return add({dtype_, shape}, [&] { return random_.uniform(least, most); });
}

Value Builder::integers(const Shape& shape, int64_t bound, DType dtype) {
  return add({dtype, shape}, [&] { return static_cast<double>(random_.below(bound)); });
}

Value Builder::add(const TensorType& type, const std::function<double()>& draw) {
  std::vector<double> contents(type.shape.count());
  std::ranges::generate(contents, draw);
  return inputs_.emplace_back(Input{traind::input(graph_, input_name(inputs_.size()), type), std::move(contents)})
      .value;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases = fused_cases();
  std::ranges::move(layer_cases(), std::back_inserter(cases));
  std::ranges::move(token_cases(), std::back_inserter(cases));
  return cases;
}

Trial::Trial(const Case& subject, DType dtype) {
  const auto expose = [&](std::string name, Value value) {
    output(name, value);
    outputs_.emplace_back(std::move(name), value.type());
  };
  Builder builder(graph_, dtype);
  const Value result = subject.build(builder);
  expose("result", result);

  Values leaves;
  std::vector<std::string> names;
  for (size_t index = 0; index < builder.inputs().size(); ++index) {
    if (!is_float(builder.inputs()[index].value.dtype())) continue;
    leaves.push_back(builder.inputs()[index].value);
    names.push_back(fmt::format("gradient {}", index));
  }
  const Values gradients = differentiate(sum(result * builder.input(result.shape()), {}), leaves);
  for (size_t index = 0; index < leaves.size(); ++index) expose(names[index], gradients[index]);
  inputs_ = builder.inputs();
}

Results Trial::run(Backend& backend, const PlanOptions& options, const Inspector& inspect) const {
  const ProgramPlan plan = make_plan(graph_, backend, options);
  AddressRecorder recorder(backend);
  Allocator allocator(recorder);
  State state(allocator, {});
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);
  std::vector<std::byte> image(plan.arena_bytes, kPoison);
  backend.upload(image, arena.data());

  for (size_t index = 0; index < inputs_.size(); ++index) {
    const auto& [value, contents] = inputs_[index];
    std::vector<std::byte> bytes(value.type().bytes());
    for (size_t i = 0; i < contents.size(); ++i)
      store_element(value.dtype(), contents[i], &bytes[i * size_of(value.dtype())]);
    executor.write(input_name(index), bytes);
  }
  executor.run();

  Results results;
  for (const auto& [name, type] : outputs_) {
    std::vector<std::byte> bytes(type.bytes());
    executor.read(name, bytes);
    std::vector<double>& values = results.emplace_back(name, type.shape.count()).second;
    for (size_t i = 0; i < values.size(); ++i) values[i] = load_element(type.dtype, &bytes[i * size_of(type.dtype)]);
  }
  if (options.guard_bytes > 0) {
    backend.download(arena.data(), image);
    check_guards(plan, std::move(image));
  }
  if (inspect) {
    for (size_t index = 0; const Launch& launch : plan.program.launches) inspect(launch, recorder.addresses(index++));
  }
  return results;
}

}  // namespace traind::conformance

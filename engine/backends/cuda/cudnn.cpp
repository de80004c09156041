#include "engine/backends/cuda/cudnn.h"

#include "base/error.h"
#include "base/text.h"
#include "engine/backends/gpu/library_attention.h"
#include "engine/ops/convolution.h"

namespace traind::gpu::cuda {
namespace {

constexpr int64_t kMaxSuggestions = 128;

// Earlier releases need a padding mask in attention's gradient unless the keys fill whole tiles.
constexpr size_t kOldestForAttention = 91501;

// Below this, a layer on our own kernel costs a step too little to warn of.
constexpr double kCostlyFlops = 1e9;

bool is_convolution(const Launch& launch) { return launch.attributes.type() == typeid(Convolution); }

class CudnnKernel final : public Kernel {
 public:
  CudnnKernel(cudnnHandle_t handle, Descriptor plan, CudnnGraph graph)
      : handle_(handle), plan_(std::move(plan)), graph_(std::move(graph)) {}

  void run(const Addresses& addresses) override {
    std::vector<void*> pointers;
    pointers.reserve(graph_.sources.size());
    for (CudnnGraph::Source& source : graph_.sources) pointers.push_back(locate(source, addresses));
    Descriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    arguments.set_array(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, graph_.ids.size(), graph_.ids.data())
        .set_array(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(),
                   static_cast<void*>(pointers.data()))
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, addresses.workspace + graph_.reserved_bytes)
        .finalize();
    CALL_IMPORTED(cudnnBackendExecute, handle_, plan_.get(), arguments.get());
  }

 private:
  static void* locate(CudnnGraph::Source& source, const Addresses& addresses) {
    if (float* value = std::get_if<float>(&source)) return value;
    const Argument& argument = std::get<Argument>(source);
    if (argument.kind == Argument::kWorkspace) return addresses.workspace;
    return (argument.kind == Argument::kInput ? addresses.inputs : addresses.outputs)[argument.index];
  }

  cudnnHandle_t handle_;
  Descriptor plan_;
  CudnnGraph graph_;
};

Descriptor engine_of(const Descriptor& configuration) {
  return configuration.read_children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
}

bool is_compiled_at_run_time(const Descriptor& configuration) {
  const auto notes = engine_of(configuration)
                         .read<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                                           CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  return std::ranges::count(notes, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

// Names the engine configuration. Returns nothing if it is non-deterministic or loses precision.
std::optional<std::string> name_if_sound(const Descriptor& configuration, DType dtype) {
  const Descriptor engine = engine_of(configuration);
  const auto notes = engine.read<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  const auto has = [&](cudnnBackendNumericalNote_t note) { return std::ranges::count(notes, note) > 0; };
  const bool uses_tensor_cores = has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  if (has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) || has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) ||
      has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) || (uses_tensor_cores && dtype == DType::kF32)) {
    return std::nullopt;
  }

  std::vector<std::pair<cudnnBackendKnobType_t, int64_t>> knobs;
  for (const Descriptor& knob : configuration.read_children(
           CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    knobs.emplace_back(
        knob.read<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1).at(0),
        knob.read_integer(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
  }
  std::ranges::sort(knobs);
  std::string name = fmt::format("cudnn:{}", engine.read_integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const auto& [knob, value] : knobs) name += fmt::format(":{}={}", static_cast<int>(knob), value);
  return uses_tensor_cores ? name + ":tc" : name;
}

// Calls `attempt`, and ignores an error that only says that cuDNN does not support the request.
void if_supported(const auto& attempt) {
  try {
    attempt();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnimplemented) throw;
  }
}

}  // namespace

std::string Cudnn::load() {
  open_library("libcudnn.so.9");
  // libcudnn is only a loader, which aborts the process at the first call if the graph library is missing.
  open_part(find_function("cudnnGetVersion"), "libcudnn_graph.so.9");
  const size_t version = IMPORTED(cudnnGetVersion)();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

Cudnn::Cudnn(cudaStream_t stream, GpuFeatures disabled) : disabled_(std::move(disabled)) {
  CALL_IMPORTED(cudnnCreate, Into(handle_));
  CALL_IMPORTED(cudnnSetStream, handle_.get(), stream);
}

Cudnn::Cudnn(std::string_view device_properties) : absent_device_(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR) {
  absent_device_
      ->set_array(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, device_properties.size(),
                  device_properties.data())
      .finalize();
}

int64_t Cudnn::workspace_bytes(const Launch& launch) {
  if (is_convolution(launch)) return convolution_workspace_bytes(launch);
  return cudnn_takes_attention(launch) ? attention_workspace_bytes(launch) : 0;
}

bool Cudnn::takes(const Launch& launch) const {
  return is_convolution(launch) || (cudnn_takes_attention(launch) && !disabled_.contains("cudnn-attention"));
}

std::vector<Candidate> Cudnn::offer(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted) const {
  if (!takes(launch)) return {};
  if (!is_convolution(launch) && IMPORTED(cudnnGetVersion)() < kOldestForAttention) {
    throw DeviceError(
        "its attention needs release 9.15.1; update it, or do without with --gpu-disable cudnn-attention");
  }
  bool may_be_empty = disabled_.contains("matrix") || launch.flops() < kCostlyFlops;
  std::vector<Candidate> offered =
      candidates(launch, workspace_bytes, kUsualCount, /*may_compile=*/true, [&](const std::string& name) {
        const bool is_wanted = wanted(name);
        may_be_empty |= !is_wanted;
        return is_wanted;
      });
  if (may_be_empty || !offered.empty()) return offered;
  throw DeviceError(fmt::format("no exact and deterministic engine takes it in {} of workspace; update cuDNN",
                                format_bytes(workspace_bytes)));
}

std::vector<Candidate> Cudnn::candidates(const Launch& launch, int64_t workspace_bytes, size_t count, bool may_compile,
                                         const Wanted& wanted) const {
  if (!takes(launch)) return {};
  size_t planned = 0;
  std::vector<Candidate> result;
  if_supported([&] {
    const CudnnGraph graph = is_convolution(launch) ? convolution_graph(launch) : attention_graph(launch);
    const int64_t limit = workspace_bytes - graph.reserved_bytes;
    Descriptor operations(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    if (handle_) operations.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
    operations.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, graph.operations).finalize();

    // The fallback engines are slow, but cover more shapes.
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      for (const Descriptor& configuration : suggest(operations, mode)) {
        const std::optional<std::string> name = name_if_sound(configuration, launch.outputs[0].dtype);
        if (!name || std::ranges::count(result, *name, &Candidate::name) > 0) continue;
        if (disabled_.contains("matrix") && name->ends_with(":tc")) continue;
        if ((!may_compile && is_compiled_at_run_time(configuration)) || (wanted && !wanted(*name))) continue;
        try {
          const Descriptor ready = plan(configuration);
          if (ready.read_integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) > limit) continue;
          result.push_back({*name, [=, this] { return std::make_unique<CudnnKernel>(handle_.get(), ready, graph); }});
          if (++planned == count) return;
        } catch (const DeviceError& error) {
          result.push_back({*name, [error]() -> std::unique_ptr<Kernel> { throw error; }});  // Other engines may work.
        } catch (const Error& error) {
          if (error.code() != ErrorCode::kUnimplemented) throw;  // A suggested engine may still decline the shape.
        }
      }
      if (planned > 0) return;
    }
  });
  return result;
}

void Cudnn::expect_engines() const {
  const WindowAxis axis{.input = 32, .output = 32, .kernel = 3, .stride = 1, .padding = 1};
  const Convolution conv{{2, {WindowAxis{}, axis, axis}}, /*batch=*/8, /*in_channels=*/64, /*out_channels=*/64, 1};
  const auto view = [](const Shape& shape) { return View{0, DType::kF32, Layout::dense(shape)}; };
  const Launch launch{&kConv, conv, {view(conv.input_shape()), view(conv.weight_shape())}, {view(conv.output_shape())}};
  const std::vector<Candidate> offered = candidates(launch, workspace_bytes(launch), 1, /*may_compile=*/false);
  if (offered.empty()) {
    throw DeviceError("it has no engine for an ordinary convolution; install all of a cuDNN 9 that knows this GPU");
  }
  offered.back().build();  // Throws if every engine has failed.
}

std::string Cudnn::device_properties() const {
  constexpr int64_t kMostBytes = 1 << 16;
  const std::vector<char> text =
      Descriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
          .set(CUDNN_ATTR_DEVICEPROP_HANDLE, CUDNN_TYPE_HANDLE, handle_.get())
          .finalize()
          .read<char>(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, kMostBytes);
  return {text.begin(), std::ranges::find(text, '\0')};
}

std::vector<Descriptor> Cudnn::suggest(const Descriptor& operations, cudnnBackendHeurMode_t mode) const {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (absent_device_) heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *absent_device_);
  std::vector<Descriptor> configurations;
  if_supported([&] {
    configurations = heuristics.finalize().read_children(CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                                         CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMaxSuggestions);
  });
  return configurations;
}

Descriptor Cudnn::plan(const Descriptor& configuration) const {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  if (handle_) plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
  if (absent_device_) plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *absent_device_);
  return plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration).finalize();
}

}  // namespace traind::gpu::cuda

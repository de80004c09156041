// cuDNN's backend API.

#include <utility>

#include "tests/stand_ins/context.h"
#include "tests/stand_ins/cudnn_engines.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins::cudnn {
namespace {

struct Handle {
  Context& context;
  cudaStream_t stream = nullptr;
};

// The meanings of the descriptors that follow a graph.
struct Suggestions {
  Graph graph;
  std::vector<Engine> engines;
};
struct Plan : Configuration {};
struct Knob {};
struct DeviceProperties {};

Handles<Handle> handles("handle");
thread_local std::string last_reason;

cudnnStatus_t answer(const char* function, const std::function<void()>& body) {
  const std::optional<Failure> failure = attempt(function, body);
  if (!failure) return CUDNN_STATUS_SUCCESS;
  last_reason = failure->what();
  switch (failure->cause) {
    case Cause::kMisuse: return CUDNN_STATUS_BAD_PARAM;
    case Cause::kUnsupported: return CUDNN_STATUS_NOT_SUPPORTED;
    case Cause::kNoMemory: return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    case Cause::kLostContext: return CUDNN_STATUS_EXECUTION_FAILED_CUDART;
    default: return CUDNN_STATUS_INTERNAL_ERROR;
  }
}

size_t size_of(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR: return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: return 8;
    default: return 4;
  }
}

void take_handle(Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  handles.find(descriptor.take<void*>(name, CUDNN_TYPE_HANDLE));
}

Graph graph_of(Descriptor& descriptor) {
  take_handle(descriptor, CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
  Graph graph;
  for (void* part : descriptor.take_all<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR)) {
    graph.push_back(descriptors().find(part)->as<Operation>());
  }
  check_graph(graph);
  return graph;
}

VariantPack pack_of(Descriptor& descriptor) {
  const auto ids = descriptor.take_all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64);
  const auto pointers = descriptor.take_all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR);
  require(ids.size() == pointers.size(), "a variant pack has a pointer for each id");
  VariantPack pack{.workspace = descriptor.take<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR)};
  for (size_t at = 0; at < ids.size(); ++at) {
    require(pack.pointers.emplace(ids[at], pointers[at]).second, "id {} is given twice", ids[at]);
  }
  return pack;
}

std::any meaning_of(Descriptor& descriptor) {
  switch (descriptor.type) {
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: return graph_of(descriptor);
    case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR: return pack_of(descriptor);
    case CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR:
      take_handle(descriptor, CUDNN_ATTR_DEVICEPROP_HANDLE);
      return DeviceProperties{};
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: {
      const auto graph = descriptor.take_child<Graph>(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
      const auto mode = descriptor.take<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE);
      return Suggestions{graph, suggest(graph, mode)};
    }
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: {
      take_handle(descriptor, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
      Plan plan{descriptor.take_child<Configuration>(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)};
      check_plan(plan);
      if (plan.engine == kCompiled) suffer(next_fault("cudnn:compile"));
      return plan;
    }
    default: return meaning_of_graph_part(descriptor);
  }
}

// The arguments of cudnnBackendGetAttribute that take its answer.
struct Reply {
  template <typename Element>
  void give(cudnnBackendAttributeType_t expected, const std::vector<Element>& values) const {
    std::copy_n(values.begin(), count_up_to(expected, std::ssize(values)), static_cast<Element*>(elements));
  }

  // The caller has created the descriptors, and they are filled in.
  void give_children(cudnnBackendDescriptorType_t kind, const std::vector<std::any>& meanings) const {
    const int64_t given = count_up_to(CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(meanings));
    for (int64_t at = 0; at < given; ++at) {
      const auto child = descriptors().find(static_cast<void**>(elements)[at]);
      require(child->type == kind, "a descriptor that is to be filled in is of the wrong kind");
      child->meaning = meanings[at];
    }
  }

  int64_t count_up_to(cudnnBackendAttributeType_t expected, int64_t available) const {
    require(type == expected, "the attribute is asked for with the wrong type");
    if (count != nullptr) *count = available;
    return std::min(available, limit);
  }

  cudnnBackendAttributeType_t type;
  int64_t limit;
  int64_t* count;
  void* elements;
};

void read(const Descriptor& descriptor, cudnnBackendAttributeName_t name, const Reply& reply) {
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS: {
      const auto& [graph, engines] = descriptor.as<Suggestions>();
      std::vector<std::any> configurations;
      configurations.reserve(engines.size());
      for (const Engine engine : engines) configurations.emplace_back(Configuration{graph, engine});
      return reply.give_children(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, configurations);
    }
    case CUDNN_ATTR_ENGINECFG_ENGINE:
      return reply.give_children(CUDNN_BACKEND_ENGINE_DESCRIPTOR, {descriptor.as<Configuration>().engine});
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: {
      const size_t knobs = descriptor.as<Configuration>().engine == kCompiled ? 1 : 0;
      return reply.give_children(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, std::vector<std::any>(knobs, Knob{}));
    }
    case CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE:
      descriptor.as<Knob>();
      return reply.give(CUDNN_TYPE_KNOB_TYPE, std::vector{CUDNN_KNOB_TYPE_TILE_SIZE});
    case CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE: descriptor.as<Knob>(); return reply.give(CUDNN_TYPE_INT64, Extents{1});
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX: return reply.give(CUDNN_TYPE_INT64, Extents{descriptor.as<Engine>()});
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      return reply.give(CUDNN_TYPE_NUMERICAL_NOTE, numerical_notes(descriptor.as<Engine>()));
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      return reply.give(CUDNN_TYPE_BEHAVIOR_NOTE, std::vector(descriptor.as<Engine>() == kCompiled ? 1 : 0,
                                                              CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION));
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return reply.give(CUDNN_TYPE_INT64, Extents{workspace_bytes(descriptor.as<Plan>())});
    case CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION: {
      descriptor.as<DeviceProperties>();
      constexpr std::string_view kJson = R"({"deviceVer":900,"multiProcessorCount":4})";
      return reply.give(CUDNN_TYPE_CHAR, std::vector(kJson.begin(), kJson.end()));
    }
    default: throw Failure(Cause::kMisuse, fmt::format("reading attribute {} is not modelled", static_cast<int>(name)));
  }
}

}  // namespace

Handles<Descriptor>& descriptors() {
  static Handles<Descriptor> live("descriptor");
  return live;
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

size_t cudnnGetVersion() { return setting("cudnn", CUDNN_VERSION); }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  switch (status) {
    case CUDNN_STATUS_BAD_PARAM: return "CUDNN_STATUS_BAD_PARAM";
    case CUDNN_STATUS_NOT_SUPPORTED: return "CUDNN_STATUS_NOT_SUPPORTED";
    case CUDNN_STATUS_EXECUTION_FAILED_CUDART: return "CUDNN_STATUS_EXECUTION_FAILED_CUDART";
    default: return "CUDNN_STATUS_INTERNAL_ERROR";
  }
}

void cudnnGetLastErrorString(char* message, size_t size) {
  message[std::exchange(last_reason, {}).copy(message, size - 1)] = '\0';
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return answer(__func__, [&] {
    current(Vendor::kNvidia).forbid_in_capture();
    handles.add(handle, std::make_shared<Handle>(Handle{current(Vendor::kNvidia)}));
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return answer(__func__, [&] { handles.release(handle); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return answer(__func__, [&] {
    require(&streams().find(stream)->context == &handles.find(handle)->context, "the stream is of another GPU");
    handles.find(handle)->stream = stream;
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* handle) {
  return answer(__func__, [&] { descriptors().add(handle, std::make_shared<Descriptor>(Descriptor{type})); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  return answer(__func__, [&] { descriptors().release(handle); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* elements) {
  return answer(__func__, [&] {
    const auto descriptor = descriptors().find(handle);
    require(!descriptor->meaning.has_value(), "the descriptor is finalized");
    require(count > 0 && elements != nullptr, "the attribute has no values");
    descriptor->attributes[name] = {type, count, {static_cast<const char*>(elements), count * size_of(type)}};
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  return answer(__func__, [&] {
    const auto descriptor = descriptors().find(handle);
    require(!descriptor->meaning.has_value(), "the descriptor is finalized already");
    std::any meaning = meaning_of(*descriptor);
    require(meaning.has_value(), "descriptors of type {} are not modelled", static_cast<int>(descriptor->type));
    require(descriptor->attributes.empty(), "it has an attribute that is not of its kind, or is not modelled");
    descriptor->meaning = std::move(meaning);
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t limit, int64_t* count,
                                       void* elements) {
  return answer(__func__, [&] { read(*descriptors().find(handle), name, {type, limit, count, elements}); });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handles.find(handle)->stream);
    stream->context.load_kernels_of("cuDNN");
    stream->context.launch(*stream,
                           work_of(descriptors().find(plan)->as<Plan>(), descriptors().find(pack)->as<VariantPack>()));
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::cudnn

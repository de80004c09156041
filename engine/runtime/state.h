#pragma once

#include <functional>
#include <unordered_map>

#include "engine/runtime/allocator.h"

namespace traind {

enum class StateRole {
  kParameter,    // Trained, unless it is frozen.
  kAdapter,      // One of LoRA's factors. It is trained, and the model has it only merged into a parameter.
  kStatistic,    // A running mean or variance.
  kCounter,      // A whole number, which PyTorch stores as int64.
  kOptimizer,    // Not part of the model.
  kAverage,      // The moving average of a parameter or statistic, named by average_name().
  kAccumulator,  // Accumulates over the micro-batches of one step, so no checkpoint needs it.
  kConstant,     // Has its `contents` from the start, and keeps them, so no checkpoint needs it.
};

inline std::string average_name(const std::string& name) { return name + ".ema"; }

struct Initializer {
  enum Kind { kConstant, kNormal, kUniform } kind = kConstant;
  double scale = 0;  // The value, the standard deviation or the bound.
};

// One fp32 tensor that lasts for the whole job.
struct StateSpec {
  std::string name;
  Shape shape;
  StateRole role;
  Initializer initializer;
  bool channels_last = false;  // PyTorch has the last axis second, as with a convolution's weight.
  // If set, it supplies the initial values in place of the initializer, in the order of stored_shape().
  std::function<std::vector<float>()> contents;

  // The tensor's shape in PyTorch and in files.
  Shape stored_shape() const;

  // A tensor of the same shape and order, which starts at zero.
  StateSpec companion(std::string companion_name, StateRole companion_role) const {
    return {std::move(companion_name), shape, companion_role, {}, channels_last};
  }
};

// The state that a job's graphs name, in the order of first mention. It holds no tensors, so planning can use it.
class StateTable {
 public:
  // Adds the tensor to `graph`, and to the table if it is new. All graphs must agree on a name's shape.
  Value declare(Graph& graph, const StateSpec& spec);

  const std::vector<StateSpec>& specs() const { return specs_; }
  const StateSpec* find(const std::string& name) const;

  // What a State of this table takes from the device.
  int64_t bytes() const;
  int64_t parameter_count() const;

 private:
  std::vector<StateSpec> specs_;
  std::unordered_map<std::string, size_t> positions_;
};

// A table's tensors on a device, in one block unless the back end isolates tensors. All but constants start as zeros.
class State {
 public:
  State(Allocator& allocator, StateTable table);
  ~State();

  const StateTable& table() const { return table_; }

  // Runs every initializer, then restart_averages(). A tensor's values depend only on the seed and its name.
  void initialize(uint64_t seed);

  // Sets each moving average to the tensor that it follows. Call it after loading weights.
  void restart_averages();

  // read() and write() lay the values out in the order of the tensor's stored_shape().
  std::vector<float> read(const std::string& name) const;
  void write(const std::string& name, std::span<const float> values);

  std::byte* address(const std::string& name) const;

 private:
  Allocator& allocator_;
  StateTable table_;
  std::vector<DeviceMemory> blocks_;
  std::unordered_map<std::string, std::byte*> addresses_;
};

}  // namespace traind

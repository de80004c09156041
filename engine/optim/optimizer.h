#pragma once

#include <variant>

#include "engine/nn/scope.h"

namespace traind {

struct Sgd {
  double momentum = 0.9;
  bool nesterov = false;
};

struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

// SGD, with the gradient of each weight that decays scaled to a share of that weight's norm.
struct Lars {
  double momentum = 0.9;
  bool nesterov = false;
  double trust = 0.001;
  double epsilon = 1e-8;
};

// The mathematics is PyTorch's and timm's.
struct OptimizerOptions {
  std::variant<Sgd, AdamW, Lars> rule;
  double weight_decay = 0;
  bool decay_norm_and_bias = false;  // If false, parameters with one axis get no weight decay.
  double layer_decay = 1;            // The ratio of each layer's learning rate to the next layer's. Above 0.
  double clip_norm = 0;              // The limit on the global norm of the gradients. 0 is no limit.
  double ema = 0;                    // The decay of the weights' moving averages. 0 keeps no averages.
  bool ema_warmup = true;            // Whether early steps use a lower decay.
};

// Appends one step of an optimiser to a graph.
class Optimizer {
 public:
  // `step` counts the steps done so far. The optimiser's tensors go into `state`, which must outlive the optimiser.
  // `loss_scale` is set if the gradients have been multiplied by it.
  Optimizer(const OptimizerOptions& options, Value step, Value lr, int layers, StateTable& state,
            Value loss_scale = {});

  // Updates the parameter at once, which frees its gradient. With clipping or a loss scale every update depends on all
  // gradients, and waits for finish().
  void add(const Parameter& parameter, Value gradient);

  // Updates the moving average of a running statistic, if averages are kept.
  void add_statistic(const Parameter& statistic);

  // Appends the deferred updates. If scaled gradients overflow, the parameters and the rule's state stay unchanged.
  void finish();

 private:
  // A rule's step for one parameter: its new value.
  using Rule = std::function<Value(const Parameter& parameter, Value gradient, bool decays)>;

  void begin_updates(Value proceed);
  void update(const Parameter& parameter, Value gradient);
  void update_average(const StateSpec& spec, Value value);

  OptimizerOptions options_;
  Value rates_;         // By layer.
  Value average_gain_;  // The share of a moving average that this step replaces. Unset without averages.
  StateTable& state_;
  Value loss_scale_;
  Value proceed_;
  Rule rule_;  // Unset while updates are deferred.

  struct Waiting {
    Parameter parameter;
    Value gradient;
    Value squared_norm;
  };
  std::vector<Waiting> waiting_;
};

}  // namespace traind

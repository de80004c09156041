#pragma once

#include <map>
#include <optional>

#include "engine/models/signature.h"
#include "engine/nn/scope.h"

namespace traind {

// A trunk gives features at strides of 2, 4 and so on.
inline constexpr int kTrunkStages = 5;
inline constexpr int64_t kTrunkStride = 1 << kTrunkStages;
// The modules in which a model keeps its backbone, and the heads of its deep supervision.
inline constexpr const char* kBackboneModule = "backbone";
inline constexpr const char* kCoarserHeadsModule = "head.coarser";

// As in timm. What is unset or empty is the model's default.
struct ModelOptions {
  int64_t num_classes;
  std::optional<bool> zero_init_last;
  double drop_rate = 0;
  double drop_path_rate = 0;
  std::string global_pool;
  std::vector<int64_t> filters;  // A U-Net's channels, level by level, or a detector's.
  std::vector<Dims> strides;     // For each of those levels, along each axis.
  std::vector<Dims> kernels;
  std::optional<bool> deep_supervision;
  std::string backbone;
  std::vector<int64_t> pyramid;  // A detector's strides.
  std::string norm;              // "instance", which is the default, or "batch".
  std::optional<double> layer_norm_eps;
  std::vector<int64_t> position_grid;  // A ViT's rows and columns of position embeddings. By default, the input's.
  std::optional<bool> position_antialias;
  bool gives_logits = true;  // For classes: a final softmax or sigmoid is left to the loss.
};

// The options that a family has.
struct ModelFeatures {
  bool zero_init_last = false;  // If it has this, it is on by default.
  bool drop_rate = false;
  bool drop_path_rate = false;
  std::vector<std::string> global_pools;  // The default comes first.
  std::vector<int64_t> filters;           // The default.
  std::vector<int64_t> pyramid;           // The default.
  // The default, which is empty if the model can do without one.
  std::optional<std::string> backbone;
  // It takes images and volumes, and has strides, kernels, a norm and deep supervision.
  bool is_unet = false;
  bool has_layer_norms = false;
  int64_t patch = 0;  // The side of a ViT's patches, each of which has a position embedding.
};

// What a user's graph has settled, and a built-in model leaves to the job. 0 or empty is not settled.
struct FixedSizes {
  int64_t batch = 0;
  int64_t channels = 0;
  std::vector<int64_t> extents;
  int64_t classes = 0;
};

// A tensor of the user's state_dict that is no state of the job, such as an integer buffer or an unused head. It is
// saved as it came.
struct CarriedTensor {
  std::string name;
  std::string dtype;  // As safetensors names it.
  Shape shape;
  std::function<std::string()> bytes;
  bool is_read = false;  // Whether `forward` has it built in, as a constant.
};

// One of a graph's own weights of two or more axes.
struct WeightSummary {
  std::string name;
  double rms = 0;
  bool looks_trained = false;
  bool is_frozen = false;
};

// What only a user's graph has.
struct ImportedTraits {
  std::vector<CarriedTensor> carried;
  std::map<std::string, std::string> tied;  // The state that each further name of the state_dict stands for.
  std::vector<WeightSummary> weights;       // Known only at submit.
  std::string final_sigmoid;                // Names the node, if there is one over several outputs.
  std::string final_softmax;                // Names the node, if it ends in a softmax or its logarithm.
  bool is_scale_invariant = false;          // Its norms are batch norms, which undo the scale of the weights.
};

// An architecture. The built-in ones have timm's names, parameter names and initialisation.
struct Model {
  // `options` with every default filled in. Refuses an option that the model lacks, or a value that it cannot take.
  ModelOptions resolve(ModelOptions options) const;
  // N,[D,]H,W,C for squares or cubes of this size.
  Shape batch_shape(int64_t batch, int64_t size, int64_t channels) const {
    return spatial_axes == 3 ? Shape{batch, size, size, size, channels} : Shape{batch, size, size, channels};
  }

  std::string name;
  int64_t default_size;
  std::string head;  // The module that depends on the number of classes, if that is known.

  // Samples N,[D,]H,W,C to logits N,classes or, if it segments, N,[D,]H,W,classes. If it detects, each location of
  // its pyramid has a box and logits: N,locations,kBoxNumbers + classes. Takes resolved options, and refuses a size
  // that it cannot take.
  std::function<Value(const Scope& root, Value samples, const ModelOptions& options)> forward;
  // For a convolutional classifier: the features of its kTrunkStages stages, the last of which it pools. The first
  // is unset if the stem has a stride of 4.
  std::function<Values(const Scope& root, Value samples, const ModelOptions& options)> trunk;

  // Set, in place of `forward`, for a graph whose inputs are fed by name.
  std::optional<Signature> signature;

  ModelFeatures features;
  bool segments = false;
  bool detects = false;
  int spatial_axes = 2;     // Of the samples.
  bool takes_rows = false;  // Whether arrays N,C and N,C,W serve too, as images of one row.
  bool is_transformer = false;
  FixedSizes fixed;
  int64_t host_bytes = 0;  // What `forward` holds.
  ImportedTraits imported;

  // How its usual pretrained weights normalise a photo: timm's default ones, or a graph's own.
  std::vector<double> mean{0.485, 0.456, 0.406};
  std::vector<double> std{0.229, 0.224, 0.225};
};

const std::vector<Model>& built_in_models();

// Refuses an unknown name, and suggests the nearest.
const Model& find_model(std::string_view name);
// Also refuses a model that has no trunk.
const Model& find_backbone(std::string_view name);

}  // namespace traind

#pragma once

// Model files: safetensors with timm's names and layouts, and metadata on how to use them.

#include <memory>
#include <optional>

#include "engine/checkpoint/safetensors.h"
#include "engine/data/roots.h"
#include "traind/internal/manifest.pb.h"

namespace traind {

// A checkpoint's files.
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";
inline constexpr const char* kManifestFile = "manifest.json";

// An open model file, and what is known of how it was trained. It holds no tensor.
struct WeightsFile {
  // What the job file calls it.
  std::string name;
  SafetensorsReader reader;
  bool written_by_traind = false;
  // The task that it was trained for. Empty for a file that does not say, if it has classes.
  std::string task;
  // One for each output, or none.
  std::vector<std::string> classes;
  // Empty as far as it is not known.
  internal::Preprocessing preprocessing;
  // Then nothing can say how a photo or a scan becomes its input.
  bool trained_on_arrays = false;
  // timm's names for the network and its pooling. Empty if they are not known.
  std::string architecture;
  std::string global_pool;
  // The fields of `model` that the architecture leaves open, such as a U-Net's strides or a ViT's epsilon.
  v1::ModelSpec network;
  // The arguments with which a hub config changes that network.
  std::vector<std::string> changed_arguments;
  // Set if the preprocessing is not known, though it should be.
  std::optional<std::string> warning;
  // What its configs ask for that a job does otherwise.
  std::vector<std::string> differences;

  bool has(const std::string& tensor) const { return reader.tensors().contains(tensor); }
  // The outputs of the module `head`, if the file has it.
  std::optional<int64_t> outputs(const std::string& head) const;
};

// The task that a file of traind's states, or else implies: before files named theirs, only a regression had no
// classes.
std::string stored_task(const std::string& stated, const std::vector<std::string>& classes);

// The name of the built-in model that computes the weights' architecture, if one does. Otherwise it is timm's name.
std::string built_in_name(const WeightsFile& weights);

// Refuses weights that are known to be for another network than the built-in model `name`, whatever their tensors.
// `field` is the one that names it.
void check_architecture(const WeightsFile& weights, const std::string& name, std::string_view field);

// What a file's tensors are to be called: as it calls them, which suits a user's graph, or as the built-in models do.
enum class TensorNames { kStored, kBuiltIn };

// `name` is a file or a model's folder under the roots, or an hf:// address, which this may download. With kBuiltIn, it
// refuses a model of Transformers' that no built-in one computes.
std::shared_ptr<const WeightsFile> open_weights(const std::string& name, const DataRoots& roots,
                                                TensorNames names = TensorNames::kStored);

std::shared_ptr<const WeightsFile> open_checkpoint_weights(const std::string& name,
                                                           const std::filesystem::path& folder);

// What `open_weights` reads back. Holds nothing that differs between two runs of one job.
Metadata model_metadata(const v1::JobSpec& job, const std::vector<std::string>& classes,
                        const internal::Preprocessing& preprocessing);

}  // namespace traind

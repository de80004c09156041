#pragma once

// Models as Hugging Face's Transformers saves them: ViT, DINOv2, ResNet and ConvNeXt.

#include "worker/artifacts/config_file.h"
#include "worker/artifacts/weights_file.h"

namespace traind {

// The config's model_type. Empty if the config is timm's.
std::string transformers_type(const ConfigFile& config);

// Whether a built-in family computes models of this model_type.
bool is_built_in_type(std::string_view type);

// Gives `weights` the built-in model's name and options. Refuses a config that no built-in model computes, by its keys.
void read_transformers_network(const ConfigFile& config, WeightsFile& weights);

// Gives `weights` its classes and its task.
void read_transformers_labels(const ConfigFile& config, WeightsFile& weights);

// Gives `weights` the preprocessing of the image processor, and notes what of it a job does otherwise.
void read_transformers_preprocessing(const ConfigFile& config, const ConfigFile& processor, WeightsFile& weights);

// Whether the tensors are those of one of these types, whatever config there is.
bool has_transformers_names(const SafetensorsReader& reader);

// Gives the tensors timm's names and layouts, and leaves out those that no classifier reads.
void rename_as_in_timm(std::string_view type, SafetensorsReader& reader);

}  // namespace traind

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

using Json = nlohmann::json;

// Pillow's numbers for its filters.
constexpr int kBilinear = 2;
constexpr int kBicubic = 3;
constexpr int kMostSide = 32768;

struct Size {
  int height;
  int width;
  // Then both are the shorter side's, and the photo keeps its shape.
  bool is_shortest_edge = false;
};

// A class of image processor, and what it assumes where its config is silent.
struct Processor {
  std::string_view name;
  Size size;
  bool crops;
  int resample;
  std::array<double, 3> mean{0.5, 0.5, 0.5};
  std::array<double, 3> std{0.5, 0.5, 0.5};
};

constexpr std::array kClipMean{0.48145466, 0.4578275, 0.40821073};
constexpr std::array kClipStd{0.26862954, 0.26130258, 0.27577711};
constexpr std::array kProcessors{Processor{"ViT", {224, 224}, false, kBilinear},
                                 Processor{"DeiT", {256, 256}, true, kBicubic},
                                 Processor{"Bit", {224, 224, true}, true, kBicubic, kClipMean, kClipStd},
                                 Processor{"CLIP", {224, 224, true}, true, kBicubic, kClipMean, kClipStd},
                                 Processor{"ConvNext", {384, 384, true}, false, kBicubic}};

// Null if it is none of kProcessors.
const Processor* find_processor(std::string_view name) {
  const auto* found = std::ranges::find_if(kProcessors, [&](const Processor& one) {
    return name.starts_with(fmt::format("{}ImageProcessor", one.name)) ||
           name == fmt::format("{}FeatureExtractor", one.name);
  });
  return found == kProcessors.end() ? nullptr : found;
}

// A single number is of the same kind as `usual`. Empty for a kind of size that no job has, such as a longest edge.
std::optional<Size> size_in(const ConfigFile& file, const std::string& key, const Size& usual) {
  if (!file.has(key)) return usual;
  const auto side = [&](const Json& value) {
    if (!value.is_number() || value < 1 || value > kMostSide || value != value.get<int>()) {
      file.refuse_value(key, fmt::format("in whole pixels, from 1 to {}", kMostSide));
    }
    return value.get<int>();
  };
  const Json& given = file.json()[key];
  if (given.is_array() && given.size() == 2) return Size{side(given[0]), side(given[1])};
  if (!given.is_object()) return Size{side(given), side(given), usual.is_shortest_edge};
  std::map<std::string, int> sides;
  for (const auto& [name, value] : given.items()) {
    if (!value.is_null()) sides[name] = side(value);
  }
  if (sides.size() == 2 && sides.contains("height") && sides.contains("width")) {
    return Size{sides["height"], sides["width"]};
  }
  if (sides.size() != 1 || !sides.contains("shortest_edge")) return std::nullopt;
  return Size{sides["shortest_edge"], sides["shortest_edge"], true};
}

std::vector<double> numbers_in(const ConfigFile& file, const std::string& key, const std::array<double, 3>& usual) {
  if (!file.has(key)) return {usual.begin(), usual.end()};
  const Json& given = file.json()[key];
  if (given.is_number()) return {given.get<double>()};
  if (!given.is_array() || given.empty() || !std::ranges::all_of(given, &Json::is_number)) {
    file.refuse_value(key, "a number for each channel");
  }
  return given.get<std::vector<double>>();
}

// A job divides bytes by 255, so any other factor goes into the mean and the deviation.
void read_normalisation(const ConfigFile& file, const Processor& usual, internal::Preprocessing& preprocessing) {
  const double factor = file.flag("do_rescale", true) ? file.number("rescale_factor", 1.0 / 255) : 1;
  if (factor <= 0) file.refuse_value("rescale_factor", "positive");
  const double white = std::abs(255 * factor - 1) < 1e-6 ? 1 : 255 * factor;
  const bool normalises = file.flag("do_normalize", true);
  for (const double mean : normalises ? numbers_in(file, "image_mean", usual.mean) : std::vector{0.0}) {
    preprocessing.add_mean(mean / white);
  }
  for (const double std : normalises ? numbers_in(file, "image_std", usual.std) : std::vector{1.0}) {
    if (std <= 0) file.refuse_value("image_std", "positive");
    preprocessing.add_std(std / white);
  }
}

// A photo is resized, and then its centre is cut out.
struct Framing {
  Size resized;
  Size cropped;
};

// ConvNeXt's processor gives the size of the crop, and from 384 on it stretches the photo instead.
std::optional<Framing> convnext_framing(const ConfigFile& file, const Size& size) {
  if (!size.is_shortest_edge) return std::nullopt;
  const Size square{size.height, size.height};
  if (size.height >= 384) return Framing{square, square};
  const double crop_pct = file.number("crop_pct", 0.875);
  if (crop_pct < 0.01) file.refuse_value("crop_pct", "at least 0.01");
  const int edge = static_cast<int>(size.height / crop_pct);
  return Framing{{edge, edge, true}, square};
}

// Empty if a job cannot do the same.
std::optional<Framing> framing_in(const ConfigFile& file, const Processor& usual) {
  const std::optional<Size> size = size_in(file, "size", usual.size);
  if (!size || !file.flag("do_resize", true) || file.flag("do_pad", false)) return std::nullopt;
  if (usual.name == "ConvNext") return convnext_framing(file, *size);
  const std::optional<Size> crop =
      file.flag("do_center_crop", usual.crops) ? size_in(file, "crop_size", {224, 224}) : size;
  if (!crop || crop->is_shortest_edge) return std::nullopt;
  return Framing{*size, *crop};
}

// False if a job cannot do the same.
bool record_framing(const Framing& framing, int channels, internal::Preprocessing& preprocessing) {
  const auto& [resized, cropped] = framing;
  const bool is_whole = cropped.height == resized.height && cropped.width == resized.width;
  const bool is_square = cropped.height == cropped.width && resized.height == resized.width;
  if (!is_whole && (!is_square || cropped.height > resized.height)) return false;
  // A job resizes to floor(size / crop_pct), which must not round to one less.
  double crop_pct = static_cast<double>(cropped.height) / resized.height;
  while (std::floor(cropped.height / crop_pct) < resized.height) crop_pct = std::nextafter(crop_pct, 0.0);
  for (const int extent : {channels, cropped.height, cropped.width}) preprocessing.add_input_size(extent);
  preprocessing.set_crop_pct(crop_pct);
  preprocessing.set_crop_mode(resized.is_shortest_edge ? "center_floor" : "squash");
  return true;
}

}  // namespace

void read_transformers_preprocessing(const ConfigFile& config, const ConfigFile& processor, WeightsFile& weights) {
  const std::string type = transformers_type(config);
  const Processor* of_model = find_processor(type == "vit"      ? "ViTImageProcessor"
                                             : type == "dinov2" ? "BitImageProcessor"
                                                                : "ConvNextImageProcessor");
  const std::string name = processor.text("image_processor_type", processor.text("feature_extractor_type", ""));
  const Processor* usual = name.empty() ? of_model : find_processor(name);
  if (usual == nullptr) {
    weights.differences.push_back(
        fmt::format("its image processor, {}, is read as {}'s; check size and the preprocessing in data", brief(name),
                    of_model->name));
    usual = of_model;
  }
  internal::Preprocessing& preprocessing = weights.preprocessing;
  read_normalisation(processor, *usual, preprocessing);

  const double resample = processor.number("resample", usual->resample);
  preprocessing.set_interpolation(resample == kBilinear ? "bilinear" : "bicubic");
  if (resample != kBilinear && resample != kBicubic) {
    weights.differences.push_back(
        fmt::format("its photos are resized by the filter {}, and here by bicubic", resample));
  }

  const double channels = config.number("num_channels", 3);
  if (channels < 1 || channels > UINT16_MAX) config.refuse_value("num_channels", "a number of channels");
  const std::optional<Framing> framing = framing_in(processor, *usual);
  if (!framing || !record_framing(*framing, static_cast<int>(channels), preprocessing)) {
    weights.differences.emplace_back(
        "no job resizes and crops as its preprocessor_config.json does; check size, data.crop_mode and data.crop_pct");
  }
}

}  // namespace traind

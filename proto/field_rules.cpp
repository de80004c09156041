#include "proto/field_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <variant>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "records/format_names.h"
#include "records/task_names.h"

namespace traind {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Value;

constexpr int kMaxPhases = 256;
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

struct Range {
  double least = -kUnbounded;
  double most = kUnbounded;
  bool above_least = false;
  bool below_most = false;
};

struct Choice {
  std::vector<std::string> values;
};

// Where something is: an address with one of the schemes, or a path.
struct Place {
  std::vector<std::string> schemes;
  bool may_be_path = true;
};

struct Budget {};

// A list of numbers, a map of them, or "balanced".
struct ClassWeights {};

// For each level of a U-Net, a list with one of these numbers for each axis.
struct PerLevel {
  std::vector<double> numbers;
};

using Rule = std::variant<Range, Choice, Place, Budget, ClassWeights, PerLevel>;

constexpr Range kAnyNumber{};
constexpr Range kNotNegative{0};
constexpr Range kPositive{.least = 0, .above_least = true};
constexpr double kMostFloat = std::numeric_limits<float>::max();
constexpr Range kPositiveFloat{std::numeric_limits<float>::min(), kMostFloat};
constexpr Range kCount{1};
constexpr Range kProbability{0, 1};
constexpr Range kShare{.least = 0, .most = 1, .above_least = true};
constexpr Range kBelowOne{.least = 0, .most = 1, .below_most = true};
constexpr Range kSide{1, 32768};

// By message and field. A phase's fields follow the job's rules.
const std::map<std::string, Rule>& rules() {
  static const std::map<std::string, Rule> table{
      {"JobSpec.task", Choice{{std::begin(records::task_names), std::end(records::task_names)}}},
      {"JobSpec.epochs", kCount},
      {"JobSpec.steps", kCount},
      {"JobSpec.max_seconds", kPositive},
      {"JobSpec.size", kSide},
      {"JobSpec.shape", kSide},
      {"JobSpec.batch", kCount},
      {"JobSpec.micro_batch", kNotNegative},
      {"JobSpec.max_steps", kNotNegative},
      {"JobSpec.precision", Choice{{"fp32", "bf16", "fp16"}}},
      {"JobSpec.resume_from", Place{{"job://"}, false}},
      {"JobSpec.devices", kCount},
      {"JobSpec.nodes", kCount},
      {"PhaseSpec.lr", kNotNegative},
      {"PhaseSpec.lr_end", kNotNegative},
      {"ModelSpec.onnx", Place{{"s3://", "gs://", "upload://"}}},
      {"ModelSpec.num_classes", Range{1, kMaxClasses}},
      {"ModelSpec.in_channels", Range{1, 65536}},
      {"ModelSpec.weights", Place{{"s3://", "gs://", "upload://", "hf://", "job://"}}},
      {"ModelSpec.drop_rate", kBelowOne},
      {"ModelSpec.drop_path_rate", kBelowOne},
      {"ModelSpec.layer_norm_eps", Range{1e-20, 1}},
      {"ModelSpec.position_grid", Range{1, 4096}},
      {"ModelSpec.filters", Range{1, 4096}},
      {"ModelSpec.pyramid", Range{4, 128}},
      {"ModelSpec.norm", Choice{{"instance", "batch"}}},
      {"ModelSpec.strides", PerLevel{{1, 2, 3, 4}}},
      {"ModelSpec.kernels", PerLevel{{1, 3, 5, 7}}},
      {"LoraSpec.rank", Range{1, 512}},
      {"LoraSpec.alpha", kPositiveFloat},
      {"DataSpec.format", Choice{{std::begin(records::format_names), std::end(records::format_names)}}},
      {"DataSpec.train", Place{{"s3://", "gs://", "upload://"}}},
      {"DataSpec.validation", Place{{"s3://", "gs://", "upload://"}}},
      {"DataSpec.validation_fraction", kBelowOne},
      {"DataSpec.folds", Range{2, 1000}},
      {"DataSpec.fold", kNotNegative},
      {"DataSpec.first_label", Range{-1, 1}},
      {"DataSpec.root", Place{{"s3://", "gs://", "upload://"}}},
      {"DataSpec.split_by", Choice{{"name", "position", "column", "set"}}},
      {"DataSpec.alpha", Choice{{"white", "black", "gray", "drop"}}},
      {"DataSpec.pixel_range", Range{INT16_MIN, UINT16_MAX}},
      {"DataSpec.crop_mode", Choice{{"center", "center_floor", "squash"}}},
      {"DataSpec.samples", Range{1, 1e8}},
      {"DataSpec.mean", kAnyNumber},
      {"DataSpec.std", kPositive},
      {"DataSpec.target_mean", Range{-kMostFloat, kMostFloat}},
      {"DataSpec.target_std", kPositiveFloat},
      {"DataSpec.interpolation", Choice{{"bilinear", "bicubic"}}},
      {"DataSpec.crop_pct", Range{0.01, 1}},
      {"DataSpec.spacing", kPositive},
      {"DataSpec.clip", kAnyNumber},
      {"DataSpec.foreground_probability", kProbability},
      {"DataSpec.normalization", Choice{{"case", "fixed"}}},
      {"DataSpec.patches_per_case", Range{1, 1e6}},
      {"AugmentSpec.flip_axes", Range{0, 2}},
      {"AugmentSpec.rotate", Range{0, 180}},
      {"AugmentSpec.scale", Range{0.25, 4}},
      {"AugmentSpec.elastic", Range{0, 0.25}},
      {"AugmentSpec.contrast", kProbability},
      {"AugmentSpec.gamma", Range{0, 4}},
      {"AugmentSpec.blur", Range{0, 8}},
      {"AugmentSpec.low_resolution", Range{0, 0.9}},
      {"AugmentSpec.crop_size", kSide},
      {"AugmentSpec.mosaic", kProbability},
      {"AugmentSpec.saturation", kProbability},
      {"AugmentSpec.hue", Range{0, 0.5}},
      {"AugmentSpec.crop_scale", kShare},
      {"AugmentSpec.flip", kProbability},
      {"AugmentSpec.rand_augment", Range{0, 10}},
      {"AugmentSpec.erase", kProbability},
      {"AugmentSpec.brightness", kProbability},
      {"AugmentSpec.noise", kNotNegative},
      {"AugmentSpec.mixup", kNotNegative},
      {"AugmentSpec.cutmix", kNotNegative},
      {"AugmentSpec.mix_batches", kCount},
      {"OptimizerSpec.name", Choice{{"adamw", "sgd", "lars"}}},
      {"OptimizerSpec.lr", kNotNegative},
      {"OptimizerSpec.momentum", kBelowOne},
      {"OptimizerSpec.betas", kBelowOne},
      {"OptimizerSpec.weight_decay", kNotNegative},
      {"OptimizerSpec.layer_decay", kShare},
      {"OptimizerSpec.clip_norm", kNotNegative},
      {"OptimizerSpec.ema", kBelowOne},
      {"ScheduleSpec.name", Choice{{"cosine", "linear", "constant"}}},
      {"ScheduleSpec.warmup_epochs", kNotNegative},
      {"ScheduleSpec.warmup_lr", kNotNegative},
      {"ScheduleSpec.min_lr", kNotNegative},
      {"LossSpec.name",
       Choice{{"cross_entropy", "dice_ce", "bce", "focal", "mse", "l1", "huber", "quality_focal", "model"}}},
      {"LossSpec.class_weights", ClassWeights{}},
      {"LossSpec.gamma", Range{0, 100}},
      {"LossSpec.delta", kPositiveFloat},
      {"LossSpec.label_smoothing", kProbability},
      {"MemorySpec.budget", Budget{}},
      {"ValidationSpec.every_epochs", kCount},
      {"ValidationSpec.skip_until_epoch", kNotNegative},
      {"ValidationSpec.mode", Choice{{"min", "max"}}},
      {"ValidationSpec.target", kAnyNumber},
      {"ValidationSpec.patience", kCount},
      {"ValidationSpec.overlap", Range{0, 0.9}},
      {"CheckpointSpec.every_steps", kNotNegative},
      {"CheckpointSpec.every_seconds", kNotNegative},
      {"CheckpointSpec.keep_last", kCount},
      {"CheckpointSpec.keep_best", kNotNegative},
      {"ExportWeightsRequest.format", Choice{{"safetensors", "onnx"}}},
  };
  return table;
}

const Rule* rule_for(const FieldDescriptor& field) {
  const std::string& owner = field.containing_type()->name();
  auto found = rules().find(owner + "." + field.name());
  if (found == rules().end() && owner == "PhaseSpec") found = rules().find("JobSpec." + field.name());
  return found == rules().end() ? nullptr : &found->second;
}

// A field's value, or one of a list's.
struct Setting {
  const Message& message;
  const FieldDescriptor* field;
  int index;
  std::string path;

  double number() const {
    const auto& access = *message.GetReflection();
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
      return field->is_repeated() ? access.GetRepeatedInt32(message, field, index) : access.GetInt32(message, field);
    }
    return field->is_repeated() ? access.GetRepeatedDouble(message, field, index) : access.GetDouble(message, field);
  }
  std::string text() const {
    const auto& access = *message.GetReflection();
    return field->is_repeated() ? access.GetRepeatedString(message, field, index) : access.GetString(message, field);
  }
  const Value& free_form() const {
    return dynamic_cast<const Value&>(message.GetReflection()->GetMessage(message, field));
  }
};

void check_number(const std::string& path, double value, const Range& range) {
  if (std::isfinite(value) && (range.above_least ? value > range.least : value >= range.least) &&
      (range.below_most ? value < range.most : value <= range.most)) {
    return;
  }
  if (!std::isfinite(value)) refuse("{} must be a finite number, not {}", path, value);
  const std::string upper =
      range.most == kUnbounded ? "" : fmt::format(" and {} {}", range.below_most ? "below" : "at most", range.most);
  refuse("{} must be {} {}{}, not {}", path, range.above_least ? "above" : "at least", range.least, upper, value);
}

void check(const Setting& setting, const Range& range) { check_number(setting.path, setting.number(), range); }

void check(const Setting& setting, const Choice& choice) {
  const std::string value = setting.text();
  if (std::ranges::count(choice.values, value) > 0) return;
  refuse("{} cannot be {:?}; did you mean {:?}? The choices are {}", setting.path, value, nearest(value, choice.values),
         fmt::join(choice.values, ", "));
}

void check(const Setting& setting, const Place& place) {
  const std::string value = setting.text();
  const bool is_path = !value.empty() && value.find("://") == std::string::npos;
  const auto starts_it = [&](const std::string& scheme) { return value.starts_with(scheme); };
  const bool allowed = is_path ? place.may_be_path : std::ranges::any_of(place.schemes, starts_it);
  if (allowed && is_bucket_uri(value)) about(setting.path, [&] { BucketUri::parse_plain(value); });
  if (allowed && value.find('\0') == std::string::npos) return;
  std::vector<std::string> forms;
  if (place.may_be_path) forms.emplace_back("be a path on the daemon's machine");
  if (!place.schemes.empty()) forms.push_back(fmt::format("start with {}", fmt::join(place.schemes, " or ")));
  refuse("{} must {}, not {:?}", setting.path, fmt::join(forms, " or "), value);
}

void check(const Setting& setting, const Budget& /*rule*/) {
  if (setting.text() != "min") about(setting.path + " must be \"min\" or a size", [&] { parse_bytes(setting.text()); });
}

void check_weight(const std::string& path, const Value& weight) {
  if (!weight.has_number_value()) refuse("{} must be a number", path);
  check_number(path, weight.number_value(), {0, 1e10});
}

void check(const Setting& setting, const ClassWeights& /*rule*/) {
  const Value& weights = setting.free_form();
  const auto& list = weights.list_value().values();
  const auto& by_name = weights.struct_value().fields();
  const int64_t count = list.size() + std::ssize(by_name);
  if (count == 0 && !weights.has_null_value() && weights.string_value() != "balanced") {
    refuse(R"({} must be a list with a number for each class, a map such as {{"cat": 2}}, or "balanced")",
           setting.path);
  }
  if (count > kMaxClassWeights) refuse("{} has {} weights, and the limit is {}", setting.path, count, kMaxClassWeights);
  for (int index = 0; index < list.size(); ++index)
    check_weight(fmt::format("{}[{}]", setting.path, index), list[index]);
  for (const auto& [name, weight] : by_name) check_weight(fmt::format("{}[{:?}]", setting.path, name), weight);
}

void check(const Setting& setting, const PerLevel& rule) {
  const auto is_allowed = [&](const Value& one) { return std::ranges::count(rule.numbers, one.number_value()) > 0; };
  const auto is_level = [&](const Value& level) {
    const auto& numbers = level.list_value().values();
    return (numbers.size() == 2 || numbers.size() == 3) && std::ranges::all_of(numbers, is_allowed);
  };
  const auto& levels = setting.free_form().list_value().values();
  if (setting.free_form().has_null_value() || (!levels.empty() && std::ranges::all_of(levels, is_level))) return;
  refuse("{0} must have a list for each level, with one of {1} for each axis, such as [[1, 1], [{2}, {2}]]",
         setting.path, fmt::join(rule.numbers, ", "), rule.numbers[1]);
}

void check_message(const Message& message, const std::string& prefix) {
  const auto& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool list = field->is_repeated();
    const Rule* rule = rule_for(*field);
    for (int index = 0; index < (list ? access.FieldSize(message, field) : 1) && !field->is_map(); ++index) {
      const Setting setting{message, field, index, prefix + field->name() + (list ? fmt::format("[{}]", index) : "")};
      if (rule != nullptr) {
        std::visit([&](const auto& kind) { check(setting, kind); }, *rule);
      } else if (field->message_type() != nullptr) {
        check_message(list ? access.GetRepeatedMessage(message, field, index) : access.GetMessage(message, field),
                      setting.path + ".");
      }
    }
  }
}

}  // namespace

void check_fields(const v1::JobSpec& spec) {
  if (spec.phases_size() > kMaxPhases)
    refuse("phases has {} entries, and the limit is {}", spec.phases_size(), kMaxPhases);
  check_message(spec, "");
}

std::vector<std::string> choices_of(const FieldDescriptor& field) {
  const auto* choice = std::get_if<Choice>(rule_for(field));
  return choice != nullptr ? choice->values : std::vector<std::string>();
}

bool is_required(const FieldDescriptor& field) {
  const std::string name = field.containing_type()->name() + "." + field.name();
  return name == "JobSpec.model" || name == "JobSpec.data" || name == "PhaseSpec.epochs";
}

}  // namespace traind

#include "worker/checkpoint.h"

#include <fcntl.h>
#include <google/protobuf/util/time_util.h>

#include <algorithm>

#include "proto/json.h"
#include "worker/weights.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Type = SafetensorsWriter::Type;

constexpr int kFormatVersion = 1;
constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr const char* kManifestFile = "manifest.json";

std::string resuming(const fs::path& folder) { return fmt::format("cannot go on from {}", folder.string()); }

std::string_view file_of(const StateSpec& spec) {
  return spec.role == StateRole::kOptimizer ? kOptimizerFile : kModelFile;
}

internal::Preprocessing preprocessing_of(const Phase& phase) {
  const Transform& transform = phase.train.options.transform;
  internal::Preprocessing preprocessing;
  for (const int64_t extent : {transform.channels, transform.height, transform.width})
    preprocessing.add_input_size(extent);
  if (is_float(phase.task.samples.dtype)) return preprocessing;  // It is used as it is.
  preprocessing.mutable_mean()->Assign(phase.task.mean.begin(), phase.task.mean.end());
  preprocessing.mutable_std()->Assign(phase.task.std.begin(), phase.task.std.end());
  preprocessing.set_interpolation(transform.interpolation == Interpolation::kBicubic ? "bicubic" : "bilinear");
  preprocessing.set_crop_pct(transform.crop_pct);
  return preprocessing;
}

// Writes the tensors that belong in `path`, and lists the file in the manifest.
void write_tensors(const fs::path& path, const Metadata& metadata, const State& state, internal::Manifest& manifest) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const StateSpec& spec : state.table().specs()) {
    if (file_of(spec) != path.filename().native()) continue;
    tensors.push_back({spec.name, spec.role == StateRole::kCounter ? Type::kI64 : Type::kF32, spec.stored_shape()});
  }
  std::ranges::sort(tensors, {}, [](const auto& tensor) { return std::pair(tensor.type != Type::kI64, tensor.name); });
  SafetensorsWriter writer(path, tensors, metadata);
  for (const SafetensorsWriter::Tensor& tensor : tensors) {
    const std::vector<float> values = state.read(tensor.name);
    if (!all_finite(values)) {
      fail(ErrorCode::kFailedPrecondition, "training diverged: {} is not finite after step {}; lower optimizer.lr",
           tensor.name, manifest.cursor().step());
    }
    if (tensor.type == Type::kI64) {
      writer.write(std::vector<int64_t>(values.begin(), values.end()));
    } else {
      writer.write(values);
    }
  }
  const SafetensorsWriter::Written written = writer.finish();
  internal::StoredFile& file = *manifest.add_files();
  file.set_name(path.filename().string());
  file.set_bytes(written.bytes);
  file.set_xxh3(fmt::format("{:016x}", written.xxh3));
}

int64_t write_manifest(const fs::path& path, const internal::Manifest& manifest) {
  const std::string text = to_json(manifest, JsonLayout::kIndented) + "\n";
  File file = File::open(path, O_WRONLY | O_CREAT | O_EXCL);
  file.write(std::as_bytes(std::span(text)));
  file.sync();
  return std::ssize(text);
}

}  // namespace

int64_t write_checkpoint(const fs::path& folder, internal::Manifest manifest, const Recipe& recipe, const Phase& phase,
                         const State& state) {
  manifest.set_format_version(kFormatVersion);
  *manifest.mutable_spec() = recipe.spec;
  manifest.mutable_classes()->Assign(recipe.classes.begin(), recipe.classes.end());
  *manifest.mutable_preprocessing() = preprocessing_of(phase);
  *manifest.mutable_create_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  fs::create_directory(folder);
  try {
    write_tensors(folder / kModelFile, model_metadata(recipe, manifest.preprocessing()), state, manifest);
    write_tensors(folder / kOptimizerFile, {{"format", "pt"}}, state, manifest);
    int64_t bytes = write_manifest(folder / kManifestFile, manifest);
    sync_folder(folder);
    for (const internal::StoredFile& file : manifest.files()) bytes += file.bytes();
    return bytes;
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
    throw;
  }
}

internal::Manifest read_manifest(const fs::path& folder, const Recipe& recipe) {
  return about(resuming(folder), [&] {
    internal::Manifest manifest;
    from_json(File::open(folder / kManifestFile, O_RDONLY).read_all(), manifest);
    if (manifest.format_version() != kFormatVersion) {
      refuse("it has format version {}, and this traind reads {}", manifest.format_version(), kFormatVersion);
    }
    const auto [saved, found] = std::ranges::mismatch(manifest.classes(), recipe.classes);
    if (saved != manifest.classes().end() || found != recipe.classes.end()) {
      refuse("the data's classes have changed since: {:?} is now {:?}", saved == manifest.classes().end() ? "" : *saved,
             found == recipe.classes.end() ? "" : *found);
    }
    return manifest;
  });
}

void read_state(const fs::path& folder, State& state) {
  about(resuming(folder), [&] {
    for (const char* name : {kModelFile, kOptimizerFile}) {
      const SafetensorsReader file(File::open(folder / name, O_RDONLY));
      for (const StateSpec& spec : state.table().specs()) {
        if (file_of(spec) == name) state.write(spec.name, file.read(spec.name, spec.stored_shape()));
      }
    }
  });
}

}  // namespace traind

#include "worker/inference/masks.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "base/channel_files.h"
#include "engine/data/volumes/volume_file.h"
#include "engine/tasks/segmentation/prediction.h"
#include "worker/config/step_config.h"
#include "worker/config/volume_defaults.h"
#include "worker/inference/answers.h"
#include "worker/inference/input_array.h"
#include "worker/inference/validation.h"

namespace traind {
namespace {

// What one mask is made from: a file, or a file for each channel.
struct Scan {
  std::string name;
  std::vector<const internal::Input*> files;
};

bool has_one_channel(const internal::Input& input) {
  bool has_one = true;  // A file that cannot be read spoils the scan that its name puts it in.
  fault_in(input, [&] { has_one = open_volume(File::open(input.file(), O_RDONLY))->layout().channels == 1; });
  return has_one;
}

// In the order of their first files. Channels that are not all there stay apart, and are refused one by one.
std::vector<Scan> group_channels(const internal::PredictTask& task, int64_t channels) {
  std::map<std::string, std::map<int64_t, const internal::Input*>> parts;
  for (const internal::Input& input : task.inputs()) {
    const std::optional<ChannelFile> part = as_channel_file(input.name());
    if (part && channels > 1 && has_one_channel(input)) parts[part->whole].emplace(part->channel, &input);
  }
  for (const internal::Input& input : task.inputs()) parts.erase(input.name());
  std::erase_if(parts, [&](const auto& entry) {
    return std::ssize(entry.second) != channels || entry.second.rbegin()->first != channels - 1;
  });

  std::vector<Scan> scans;
  for (const internal::Input& input : task.inputs()) {
    const std::optional<ChannelFile> part = as_channel_file(input.name());
    const auto whole = part ? parts.find(part->whole) : parts.end();
    if (whole == parts.end() || !whole->second.contains(part->channel)) {
      scans.push_back({input.name(), {&input}});
    } else if (part->channel == 0) {
      Scan& scan = scans.emplace_back(Scan{whole->first});
      for (const auto& [channel, file] : whole->second) scan.files.push_back(file);
    }
  }
  return scans;
}

// As fault_in, with the caller's names for all of the scan's files.
std::optional<v1::Prediction> fault_in_scan(const Scan& scan, const std::function<void()>& read) {
  std::optional<v1::Prediction> fault = fault_in(*scan.files.front(), read);
  if (!fault) return std::nullopt;
  fault->set_path(scan.name);
  std::string& reason = *fault->mutable_error();
  for (const internal::Input* input : scan.files) {
    const size_t at = reason.find(input->file());
    if (at != std::string::npos) reason.replace(at, input->file().size(), input->name());
  }
  return fault;
}

void write_masks(const SavedModel& model, std::span<const Scan> scans, Reporter& reporter,
                 const std::function<void(const Scan&, const std::string& mask)>& write) {
  Answers answers(model.output_names(), reporter);
  for (const Scan& scan : scans) {
    v1::Prediction written;
    written.set_path(scan.name);
    written.set_mask(scan.files.front()->mask_file());
    answers.add(fault_in_scan(scan, [&] { write(scan, written.mask()); }).value_or(written));
    answers.flush();
  }
}

LabelValues label_values_of(const SavedModel& model) {
  const auto& values = model.manifest().preprocessing().label_values();
  return {values.begin(), values.end()};
}

// Each array of images gets one of labels, without the channels' axis.
void segment_images(SavedModel& model, std::span<const Scan> scans, Reporter& reporter) {
  const Transform transform = plain_transform(model.phase());
  const int64_t pixels = transform.extents().count();
  const int64_t classes = model.phase().job.model().num_classes();
  const LabelValues values = label_values_of(model);
  const auto describe = [&](StateTable& table) {
    const StepConfig config = step_config(model.phase());
    const int64_t output_bytes = model.phase().micro_batch * pixels * classes * size_of(DType::kF32);
    const int64_t mask_bytes = pixels * int64_t{sizeof(float) + sizeof(uint16_t)};
    return SavedModel::Work{prediction_graph(config, table),
                            config.batch.bytes() + output_bytes + mask_bytes + Answers::kBytes};
  };
  std::optional<Executor> executor;
  model.load(1, describe,
             [&](const ProgramPlan& program, State& state, Arena& arena) { executor.emplace(program, state, arena); });
  std::vector<float> batch(model.phase().micro_batch * transform.elements());
  std::vector<float> scores(model.phase().micro_batch * pixels * classes);
  std::vector<float> likeliest(pixels);
  std::vector<std::byte> bytes;

  write_masks(model, scans, reporter, [&](const Scan& scan, const std::string& path) {
    if (!is_array(scan.name)) refuse_unprepared();
    const InputArray array(scan.files.front()->file(), transform, false);
    File mask = File::open(path, O_WRONLY | O_CREAT | O_TRUNC);
    const std::array shape{array.samples(), transform.height, transform.width};
    write_npy_header(mask, needs_two_bytes(values) ? "<u2" : "|u1",
                     std::span(shape).subspan(array.is_single() ? 1 : 0));
    for (int64_t index = 0; index < array.samples(); ++index) {
      array.read(index, batch);
      executor->write(fields::kImage, std::as_bytes(std::span(batch)));
      executor->read(executor->run(), ports::kPredictions, std::as_writable_bytes(std::span(scores)));
      reporter.count_batch();
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        const std::span row = std::span(scores).subspan(pixel * classes, classes);
        likeliest[pixel] = std::ranges::max_element(row) - row.begin();
      }
      encode_labels(likeliest, values, bytes);
      mask.write(bytes);
    }
  });
}

void segment_volumes(SavedModel& model, std::span<const Scan> scans, Reporter& reporter) {
  const bool takes_files = model.knows_preprocessing();
  const bool takes_arrays = !takes_files || !model.phase().format.resamples();
  const auto settings = [&] {
    return MaskSettings{volume_preprocessing(model.manifest().preprocessing()), label_values_of(model),
                        sliding_windows(model.phase())};
  };
  const auto open = [&](const Scan& scan) {
    if (!is_array(scan.name) && !takes_files) refuse_unprepared();
    if (is_array(scan.name) && !takes_arrays) {
      refuse("the job was trained on NIfTI files, and an array does not say how it lies in space; save it as NIfTI");
    }
    std::vector<File> files;
    files.reserve(scan.files.size());
    for (const internal::Input* input : scan.files) files.push_back(File::open(input->file(), O_RDONLY));
    return files;
  };
  const auto describe = [&](StateTable& table) {
    int64_t most = 0;
    for (const Scan& scan : scans) {
      fault_in_scan(scan, [&] { most = std::max(most, mask_prediction_bytes(open(scan), settings())); });
    }
    return SavedModel::Work{prediction_graph(step_config(model.phase()), table), most + Answers::kBytes};
  };
  std::optional<Executor> executor;
  model.load(model.phase().micro_batch, describe,
             [&](const ProgramPlan& program, State& state, Arena& arena) { executor.emplace(program, state, arena); });

  const std::function<void()> on_batch = [&] { reporter.count_batch(); };
  write_masks(model, scans, reporter, [&](const Scan& scan, const std::string& path) {
    predict_mask(open(scan), path, settings(), patch_model(*executor, on_batch));
  });
}

}  // namespace

void predict_masks(SavedModel& model, const internal::PredictTask& task, Reporter& reporter) {
  const PhaseSettings& phase = model.phase();
  if (phase.model.spatial_axes != 3) return segment_images(model, group_channels(task, 1), reporter);
  segment_volumes(model, group_channels(task, phase.job.model().in_channels()), reporter);
}

}  // namespace traind

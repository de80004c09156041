#include "worker/inference/masks.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "base/channel_files.h"
#include "engine/data/overlay.h"
#include "engine/data/volumes/volume_file.h"
#include "engine/tasks/segmentation/prediction.h"
#include "worker/config/label_fields.h"
#include "worker/config/step_config.h"
#include "worker/config/volume_defaults.h"
#include "worker/inference/answers.h"
#include "worker/inference/input_array.h"
#include "worker/inference/validation.h"

namespace traind {
namespace {

// The sums of a volume's probabilities lie in memory up to this share of the room, and up to this size.
constexpr int64_t kSlabShare = 8;
constexpr int64_t kMostSlabBytes = int64_t{1} << 30;
// The overlay of an array of images shows the first few.
constexpr int64_t kMostShownImages = 4;

// What one mask is made from: a file, or a file for each channel.
struct Scan {
  std::string name;
  std::vector<const internal::Input*> files;
};

bool has_one_channel(const internal::Input& input) {
  bool has_one = true;  // A file that cannot be read spoils the scan that its name puts it in.
  fault_in(std::array{&input},
           [&] { has_one = open_volume(File::open(input.file(), O_RDONLY))->layout().channels == 1; });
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

// `image` has its channels last.
Picture draw_sample(const Transform& transform, std::span<const float> image, std::span<const float> classes) {
  const auto raster_of = [&](std::span<const float> values, int64_t channels) {
    const auto read_row = [=](int64_t channel, int64_t row, std::span<float> to) {
      for (int64_t x = 0; x < std::ssize(to); ++x) to[x] = values[(row * to.size() + x) * channels + channel];
    };
    return Raster{transform.height, transform.width, channels, read_row};
  };
  Picture picture = draw_image(raster_of(image, transform.channels), transform.height, transform.width);
  draw_mask(raster_of(classes, 1), false, picture);
  return picture;
}

class MaskPredictor {
 public:
  MaskPredictor(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter)
      : model_(model),
        ensemble_(ensemble),
        task_(task),
        reporter_(reporter),
        classes_(model.phase().job.model().num_classes()),
        labels_(label_map_of(model.manifest().preprocessing())) {}

  // Each array of images gets one of labels, without the channels' axis.
  void segment_arrays() {
    const Transform transform = plain_transform(model_.phase());
    const int64_t pixels = transform.extents().count();
    const auto describe = [&](StateTable& table) {
      const StepConfig config = step_config(model_.phase());
      const int64_t output_bytes = model_.phase().inference_batch * pixels * classes_ * size_of(DType::kF32);
      const int64_t mask_bytes = pixels * int64_t{sizeof(float) + sizeof(uint16_t)} + RunningMean::kBytes;
      const int64_t drawing = task_.overlay() ? drawing_bytes(kMostShownImages * pixels, transform.width) : 0;
      return SavedModel::Work{prediction_graph(config, table),
                              config.batch.bytes() + output_bytes + mask_bytes + drawing + Answers::kBytes};
    };
    load(1, describe);
    answer(group_channels(task_, 1), [&](const Scan& scan) { segment_array(*scan.files.front(), transform); });
  }

  // Volumes and images of any size.
  void slide_windows() {
    const std::vector<Scan> scans = group_channels(task_, model_.phase().job.model().in_channels());
    const auto describe = [&](StateTable& table) {
      int64_t most = 0;
      for (const Scan& scan : scans) {
        fault_in(scan.files,
                 [&] { most = std::max(most, mask_prediction_bytes(open(scan), settings(), extras_of(scan))); });
      }
      return SavedModel::Work{prediction_graph(step_config(model_.phase()), table), most + Answers::kBytes};
    };
    load(model_.phase().inference_batch, describe);
    const std::function<void()> on_batch = [&] { reporter_.count_batch(); };
    answer(scans, [&](const Scan& scan) {
      predict_mask(open(scan), scan.files.front()->mask_file(), settings(),
                   patch_model(executor_.value(), index_errors_.value(), on_batch), extras_of(scan));
    });
  }

 private:
  void load(int64_t most_samples, const SavedModel::Describe& describe) {
    model_.load(most_samples, describe, [&](const ProgramPlan& program, State& state, Arena& arena) {
      executor_.emplace(program, state, arena);
      index_errors_.emplace(program, step_config(model_.phase()));
    });
  }

  void answer(std::span<const Scan> scans, const std::function<void(const Scan&)>& write) {
    const std::vector<std::string>& names = model_.output_names();
    Answers answers(names, reporter_, task_.overlay() ? legend_of(names, classes_, false) : Legend());
    for (const Scan& scan : scans) {
      v1::Prediction written;
      written.set_mask(scan.files.front()->mask_file());
      written.set_overlay(extras_of(scan).overlay);
      v1::Prediction outcome = ensemble_.attempt(scan.files, [&] { write(scan); }).value_or(written);
      outcome.set_path(scan.name);
      answers.add(std::move(outcome));
      answers.flush();
    }
  }

  MaskSettings settings() const {
    Windows windows = sliding_windows(model_.phase());
    windows.slab_limit = std::min(model_.room() / kSlabShare, kMostSlabBytes);
    return {volume_preprocessing(model_.manifest().preprocessing()), labels_, windows,
            model_.phase().format.has_image_cases()};
  }

  MaskExtras extras_of(const Scan& scan) const {
    const internal::Input& input = *scan.files.front();
    return {task_.overlay() ? input.overlay_file() : "", ensemble_.weights(), input.sums_file()};
  }

  std::vector<File> open(const Scan& scan) const {
    const FormatDef& format = model_.phase().format;
    if (!is_array(scan.name) && !model_.knows_preprocessing()) refuse_unprepared();
    if (is_array(scan.name) && model_.knows_preprocessing() && format.resamples() && !format.has_image_cases()) {
      refuse("the job was trained on NIfTI files, and an array does not say how it lies in space; save it as NIfTI");
    }
    std::vector<File> files;
    files.reserve(scan.files.size());
    for (const internal::Input* input : scan.files) files.push_back(File::open(input->file(), O_RDONLY));
    return files;
  }

  void segment_array(const internal::Input& input, const Transform& transform) {
    if (!is_array(input.name())) refuse_unprepared();
    const InputArray array(input.file(), transform, false);
    const int64_t pixels = transform.extents().count();
    const LabelValues values = labels_.values();
    RunningMean mean(input.sums_file(), ensemble_.weights(), array.samples() * pixels * classes_);
    File mask = File::open(input.mask_file(), O_WRONLY | O_CREAT | O_TRUNC);
    const std::array shape{array.samples(), transform.height, transform.width};
    write_npy_header(mask, needs_two_bytes(values) ? "<u2" : "|u1",
                     std::span(shape).subspan(array.is_single() ? 1 : 0));

    std::vector<float> batch(model_.phase().inference_batch * transform.elements());
    std::vector<float> scores(model_.phase().inference_batch * pixels * classes_);
    const std::span probabilities = std::span(scores).first(pixels * classes_);
    std::vector<float> likeliest(pixels);
    std::vector<std::byte> bytes;
    std::vector<Picture> shown;
    const std::function<void()> on_batch = [&] { reporter_.count_batch(); };
    for (int64_t index = 0; index < array.samples(); ++index) {
      array.read(index, batch);
      patch_model(executor_.value(), index_errors_.value(), on_batch)(batch, scores);
      mean.add(probabilities);
      if (!ensemble_.weights().is_last()) continue;
      choose_classes(probabilities, likeliest);
      encode_labels(likeliest, values, bytes);
      mask.write(bytes);
      if (task_.overlay() && index < kMostShownImages) shown.push_back(draw_sample(transform, batch, likeliest));
    }
    if (!shown.empty()) write_png(side_by_side(shown), input.overlay_file());
  }

  SavedModel& model_;
  const Ensemble& ensemble_;
  const internal::PredictTask& task_;
  Reporter& reporter_;
  const int64_t classes_;
  const LabelMap labels_;
  std::optional<Executor> executor_;
  std::optional<IndexErrors> index_errors_;
};

}  // namespace

void predict_masks(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter) {
  const PhaseSettings& phase = model.phase();
  MaskPredictor predictor(model, ensemble, task, reporter);
  phase.model.spatial_axes == 3 || phase.format.resamples() ? predictor.slide_windows() : predictor.segment_arrays();
}

}  // namespace traind

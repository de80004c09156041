#include "engine/tasks/segmentation/prediction.h"

#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "engine/data/volumes/preprocess.h"
#include "engine/data/volumes/reorienter.h"
#include "engine/data/volumes/resampler.h"
#include "engine/tasks/segmentation/slices.h"
#include "engine/tasks/segmentation/sliding_windows.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

std::unique_ptr<VolumeFile> open_source(std::span<const File> sources, size_t index, const MaskSettings& settings) {
  auto volume = open_volume(sources[index], image_channels(settings.windows.channels, std::ssize(sources)));
  if (volume->is_image() != settings.takes_images) {
    refuse("{} is {}, and the job was trained on {}", volume->name(), volume->is_image() ? "an image" : "a volume",
           settings.takes_images ? "images" : "volumes");
  }
  return volume;
}

// A volume to predict for, and the grid on which the model sees it.
struct Input {
  Input(std::span<const File> sources, const MaskSettings& settings)
      : first(open_source(sources, 0, settings)), grid(first->layout()) {
    const Regridding regridding = first->is_array() ? Regridding{.extent = grid.extent}
                                                    : regridding_of(first->name(), first->geometry(),
                                                                    settings.windows.channels, settings.preprocessing);
    grid.extent = regridding.extent;
    turns.push_back(regridding.turn);
    preparation_bytes = first->bytes() - VolumeFile::kBytes + preprocessing_bytes(first->layout(), regridding);
    for (size_t index = 1; index < sources.size(); ++index) {
      const std::unique_ptr<VolumeFile> part = open_source(sources, index, settings);
      for (const VolumeFile* file : {first.get(), part.get()}) {
        if (file->is_array()) refuse("{} is an array, which must hold all of its channels itself", file->name());
      }
      const Turn onto_first =
          alignment_of(part->name(), part->geometry(), first->name(), first->geometry(), settings.preprocessing);
      turns.push_back(onto_first.then(regridding.turn));
      grid.channels += part->layout().channels;
      preparation_bytes =
          std::max(preparation_bytes,
                   first->bytes() + part->bytes() + preprocessing_bytes(part->layout(), {turns.back(), grid.extent}));
    }
    if (grid.channels != settings.windows.channels) {
      refuse("{} has {} channels, and the model takes {}", first->name(), grid.channels, settings.windows.channels);
    }
  }

  // The first file's own voxels, once they have been turned.
  VolumeLayout turned() const {
    return {.extent = turns[0].permuted(first->layout().extent), .reversed = grid.reversed};
  }

  SlicePlacement placement(const Preprocessing& preprocessing) const {
    const std::string own = orientation_of(first->geometry());
    return {{turned().extent, turns[0].permuted(first->geometry().spacing)},
            !own.empty() && is_orientation(preprocessing.orientation) ? preprocessing.orientation : own};
  }

  std::unique_ptr<VolumeFile> first;
  VolumeLayout grid;
  // One for each file.
  std::vector<Turn> turns;
  int64_t preparation_bytes = 0;
};

PreparedImage prepare(const Input& input, std::span<const File> sources, const MaskSettings& settings,
                      const fs::path& scratch_folder) {
  if (input.first->is_array()) return PreparedImage(sources.front().share());
  File file = nameless_file(scratch_folder);
  ImageWriter writer(input.grid.channels, input.grid.extent, settings.preprocessing, file);
  writer.add(*input.first, input.turns[0]);
  for (size_t index = 1; index < sources.size(); ++index) {
    writer.add(*open_source(sources, index, settings), input.turns[index]);
  }
  return {file, settings.preprocessing};
}

// Takes the classes of the input's own voxels, a plane at a time and in their stored order.
class Outputs {
 public:
  Outputs(const Input& input, const fs::path& mask, const MaskSettings& settings, fs::path overlay)
      : writer_(input.first->mask_writer(File::open(mask, O_WRONLY | O_CREAT | O_TRUNC), settings.labels)),
        overlay_(std::move(overlay)),
        placement_(input.placement(settings.preprocessing)) {
    if (overlay_.empty()) return;
    turn_.emplace(input.first->layout().extent, input.turns[0], mask.parent_path());
    kept_.emplace(input.turned(), mask.parent_path());
  }

  static int64_t bytes(const Input& input, bool has_overlay) {
    const int64_t drawing =
        Reorienter::bytes(input.first->layout().extent, input.turns[0]) + overlay_bytes(input.grid, input.turned());
    return input.first->mask_writer_bytes() + (has_overlay ? drawing : 0);
  }

  void add(std::span<float> classes) {
    writer_->write(classes);
    if (turn_) turn_->push(classes, [&](std::span<float> turned) { kept_.value().add(turned); });
  }

  void finish(const PreparedImage& image) {
    writer_->finish();
    if (kept_) write_png(draw_overlay(image.unscaled(), kept_->volume(), placement_), overlay_);
  }

 private:
  const std::unique_ptr<MaskWriter> writer_;
  const fs::path overlay_;
  const SlicePlacement placement_;
  // For the overlay, which is drawn from the turned image.
  std::optional<Reorienter> turn_;
  std::optional<KeptMask> kept_;
};

}  // namespace

void choose_classes(std::span<const float> probabilities, std::span<float> classes) {
  const size_t count = probabilities.size() / classes.size();
  for (size_t voxel = 0; voxel < classes.size(); ++voxel) {
    const std::span p = probabilities.subspan(voxel * count, count);
    classes[voxel] = std::ranges::max_element(p) - p.begin();
  }
}

void predict_mask(std::span<const File> sources, const fs::path& mask, const MaskSettings& settings,
                  const PatchModel& model, const MaskExtras& extras) {
  const int64_t classes = settings.windows.classes;
  if (classes > kMaxVoxelClasses) refuse("the model has {} classes, and a mask holds {}", classes, kMaxVoxelClasses);
  const fs::path folder = mask.parent_path();
  const Input input(sources, settings);
  const VolumeLayout turned = input.turned();
  RunningMean mean(extras.sums, extras.weights, voxels_in(turned.extent) * classes);
  const PreparedImage image = prepare(input, sources, settings, folder);
  std::optional<Outputs> outputs;
  if (extras.weights.is_last()) outputs.emplace(input, mask, settings, extras.overlay);

  // A model that is alone turns back only the classes that it chose.
  const bool is_alone = extras.weights.is_alone();
  Reorienter turn_back(turned.extent, input.turns[0].inverse(), folder, is_alone ? 1 : classes);
  std::vector<float> likeliest((is_alone ? turned : input.first->layout()).plane_voxels());
  const PlaneSink write = [&](std::span<float> chosen) { outputs.value().add(chosen); };
  const PlaneSink average = [&](std::span<float> probabilities) {
    mean.add(probabilities);
    if (!outputs) return;
    choose_classes(probabilities, likeliest);
    write(likeliest);
  };
  const PlaneSink take = [&](std::span<float> probabilities) {
    if (!is_alone) return turn_back.push(probabilities, average);
    choose_classes(probabilities, likeliest);
    turn_back.push(likeliest, write);
  };
  // Probabilities are resampled, and not labels, so a border is not in steps of the coarser grid.
  Resampler resampler(input.grid.stored(), turned.stored(), classes, Resampler::Method::kTrilinear);
  SlidingWindows(settings.windows, {&input.grid, 1}, folder).run(image, input.grid, model, [&](std::span<float> plane) {
    resampler.push(plane, take);
  });
  if (outputs) outputs->finish(image);
}

int64_t mask_prediction_bytes(std::span<const File> sources, const MaskSettings& settings, const MaskExtras& extras) {
  const Input input(sources, settings);
  const VolumeLayout turned = input.turned();
  const int64_t classes = settings.windows.classes;
  const bool is_alone = extras.weights.is_alone();
  const int64_t choosing = (is_alone ? turned : input.first->layout()).plane_voxels() * int64_t{sizeof(float)} +
                           Reorienter::bytes(turned.extent, input.turns[0].inverse(), is_alone ? 1 : classes) +
                           (is_alone ? 0 : RunningMean::kBytes);
  // Preparation is over by then, but the allocator may keep what it used.
  return input.preparation_bytes + SlidingWindows::bytes(settings.windows, {&input.grid, 1}) +
         Resampler::bytes(input.grid.stored(), turned.stored(), classes) + choosing +
         (extras.weights.is_last() ? Outputs::bytes(input, !extras.overlay.empty()) : 0);
}

}  // namespace traind

#include "engine/tasks/segmentation/prediction.h"

#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "engine/data/volumes/preprocess.h"
#include "engine/data/volumes/reorienter.h"
#include "engine/data/volumes/resampler.h"
#include "engine/tasks/segmentation/sliding_windows.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// A volume to predict for, and the grid on which the model sees it.
struct Input {
  Input(std::span<const File> sources, const MaskSettings& settings)
      : first(open_volume(sources.front())), grid(first->layout()) {
    const Regridding regridding = first->is_array() ? Regridding{.extent = grid.extent}
                                                    : regridding_of(first->name(), first->geometry(),
                                                                    settings.windows.channels, settings.preprocessing);
    grid.extent = regridding.extent;
    turns.push_back(regridding.turn);
    preparation_bytes = preprocessing_bytes(first->layout(), regridding);
    for (const File& source : sources.subspan(1)) {
      const std::unique_ptr<VolumeFile> part = open_volume(source);
      for (const VolumeFile* file : {first.get(), part.get()}) {
        if (file->is_array()) refuse("{} is an array, which must hold all of its channels itself", file->name());
      }
      const Turn onto_first =
          alignment_of(part->name(), part->geometry(), first->name(), first->geometry(), settings.preprocessing);
      turns.push_back(onto_first.then(regridding.turn));
      grid.channels += part->layout().channels;
      preparation_bytes = std::max(preparation_bytes,
                                   first->bytes() + preprocessing_bytes(part->layout(), {turns.back(), grid.extent}));
    }
    if (grid.channels != settings.windows.channels) {
      refuse("{} has {} channels, and the model takes {}", first->name(), grid.channels, settings.windows.channels);
    }
  }

  // The first file's own voxels, once they have been turned.
  VolumeLayout turned() const {
    return {.extent = turns[0].permuted(first->layout().extent), .reversed = grid.reversed};
  }

  std::unique_ptr<VolumeFile> first;
  VolumeLayout grid;
  // One for each file.
  std::vector<Turn> turns;
  int64_t preparation_bytes = 0;
};

PreparedImage prepare(const Input& input, std::span<const File> sources, const Preprocessing& preprocessing,
                      const fs::path& scratch_folder) {
  if (input.first->is_array()) return PreparedImage(duplicate(sources.front()));
  File file = nameless_file(scratch_folder);
  ImageWriter writer(input.grid.channels, input.grid.extent, preprocessing, file);
  writer.add(*input.first, input.turns[0]);
  for (size_t index = 1; index < sources.size(); ++index) {
    writer.add(*open_volume(sources[index]), input.turns[index]);
  }
  return {file, preprocessing};
}

}  // namespace

void predict_mask(std::span<const File> sources, const fs::path& mask, const MaskSettings& settings,
                  const PatchModel& model) {
  const int64_t classes = settings.windows.classes;
  if (classes > kMaxVoxelClasses) refuse("the model has {} classes, and a mask holds {}", classes, kMaxVoxelClasses);
  const Input input(sources, settings);
  const PreparedImage image = prepare(input, sources, settings.preprocessing, mask.parent_path());

  const VolumeLayout turned = input.turned();
  const std::unique_ptr<MaskWriter> writer =
      input.first->mask_writer(File::open(mask, O_WRONLY | O_CREAT | O_TRUNC), LabelMap::of(settings.label_values));
  const PlaneSink write = [&](std::span<float> plane) { writer->write(plane); };
  Reorienter turn_back(turned.extent, input.turns[0].inverse(), mask.parent_path());
  std::vector<float> likeliest(turned.plane_voxels());
  const PlaneSink choose_classes = [&](std::span<float> probabilities) {
    for (size_t voxel = 0; voxel < likeliest.size(); ++voxel) {
      const std::span p = probabilities.subspan(voxel * classes, classes);
      likeliest[voxel] = std::ranges::max_element(p) - p.begin();
    }
    turn_back.push(likeliest, write);
  };
  // Probabilities are resampled, and not labels, so a border is not in steps of the coarser grid.
  Resampler resampler(input.grid.stored(), turned.stored(), classes, Resampler::Method::kTrilinear);
  SlidingWindows(settings.windows, {&input.grid, 1}).run(image, input.grid, model, [&](std::span<float> plane) {
    resampler.push(plane, choose_classes);
  });
  writer->finish();
}

int64_t mask_prediction_bytes(std::span<const File> sources, const MaskSettings& settings) {
  const Input input(sources, settings);
  const VolumeLayout turned = input.turned();
  const int64_t writing = turned.plane_voxels() * int64_t{sizeof(float)} +
                          Reorienter::bytes(turned.extent, input.turns[0].inverse()) + input.first->mask_writer_bytes();
  // Preparation is over by then, but the allocator may keep what it used.
  return input.preparation_bytes + SlidingWindows::bytes(settings.windows, {&input.grid, 1}) +
         Resampler::bytes(input.grid.stored(), turned.stored(), settings.windows.classes) + writing;
}

}  // namespace traind

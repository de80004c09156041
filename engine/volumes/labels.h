#pragma once

#include <bitset>
#include <optional>
#include <span>
#include <string>

#include "engine/data/dataset.h"
#include "engine/volumes/volume_file.h"

namespace traind {

// Rounds labels that were saved as floats, and makes NaN background. Refuses any that is no class's number.
void check_labels(std::span<float> labels, const std::string& file);

// The labels that occur in a volume.
using LabelSet = std::bitset<kMaxVoxelClasses>;
LabelSet scan_labels(VolumeFile& labels);
int largest_label(const LabelSet& labels);

// A sample of a case's foreground voxels, in a file, with equally many for each class that the case has.
class ForegroundIndex {
 public:
  static void write(VolumeFile& labels, File& to);

  explicit ForegroundIndex(File file);
  int largest_label() const;
  // Every class is equally likely, however small. Empty if the case is all background.
  std::optional<Extent> pick(Random& random) const;

 private:
  File file_;
};

// The most that scanning or indexing a volume with this many classes holds, its file aside.
int64_t label_scan_bytes(int64_t classes);

}  // namespace traind

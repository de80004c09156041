#pragma once

#include <optional>

#include "engine/data/dataset.h"
#include "engine/data/label_values.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {

// The values that occur in a volume of labels.
LabelValues scan_labels(VolumeFile& labels);

// A sample of a case's foreground voxels, in a file, with equally many for each class that the case has.
class ForegroundIndex {
 public:
  // Leaves out what is not below `count`, which is ignored.
  static void write(VolumeFile& classes, int64_t count, File& to);
  static int64_t most_file_bytes(int64_t count);

  explicit ForegroundIndex(File file);
  // Every class is equally likely, however small. Empty if the case is all background.
  std::optional<Extent> pick(Random& random) const;

 private:
  File file_;
};

// The most that scanning or indexing a volume with this many classes holds, its file aside.
int64_t label_scan_bytes(int64_t classes);

}  // namespace traind

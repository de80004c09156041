#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/data_cache.h"
#include "engine/data/dataset.h"
#include "engine/data/label_values.h"
#include "engine/data/source.h"
#include "engine/data/volumes/orientation.h"

namespace traind {

class PreparedCase;
struct ScanRequest;

struct VolumeOptions {
  // Without an orientation, the set takes its commonest one.
  Preprocessing preprocessing;
  // Shared by all jobs, and created when needed. A set that is only planned can do without.
  DataCache cache;
  // For scanning labels and for preprocessing.
  int threads = 1;
  // Without any, the set chooses them for a model of `classes`: see choose_label_values.
  LabelValues label_values;
  int64_t classes = 0;
  // Those of the training set, if this is another.
  std::vector<std::string> class_names;
  // For a job whose checkpoint lists its cases: calls its argument with each one's name. Those keep their numbers, even
  // if they are gone or damaged, and then have no stamp.
  std::function<void(const std::function<void(const std::string&)>&)> for_each_earlier_name;
  // As ScanRequest's. Once the set is open, `labels` says how all of its masks are read.
  LabelMap labels;
  LabelMap labels_of_weights;
  bool is_training_set = true;
  bool needs_foreground = false;
  int64_t channels = 0;
};
VolumeOptions volume_options(const ScanRequest& request);

// A plane of one of a case's files, before it is turned and resampled. Each channel's planes come in their order.
struct StoredPlane {
  const VolumeLayout& layout;
  // Brings the file's axes onto the set's.
  const Turn& turn;
  // Counted over all of the case's files.
  int64_t channel;
  int64_t index;
  std::span<const float> values;
};
using StoredPlaneSink = std::function<void(const StoredPlane&)>;

// Labelled volumes, one sample a case. Its readers give training patches of f32[D,H,W,C] with u8[D,H,W] labels.
class VolumeSet : public Dataset {
 public:
  // Fills the cache with the cases that it lacks. Must have returned before any case is read. Calls `on_progress` on
  // this thread with the number of cases done, and stops if that throws.
  virtual void prepare(const std::function<void(int64_t)>& on_progress = {}) const = 0;
  // The most that opening the set and `prepare` take. All of it has been freed when they return.
  virtual int64_t preparation_bytes() const = 0;
  // The most that its prepared cases take in the cache.
  virtual int64_t cache_bytes() const { return 0; }

  // False for MLPerf's arrays, to which no preprocessing applies.
  virtual bool is_preprocessed() const = 0;
  // What its cases are turned to. kAsStored if none says where it lies.
  virtual const std::string& orientation() const = 0;
  // Takes "hippocampus_006", with or without its extension; "case_00012", or MLPerf's "00012".
  virtual std::optional<int64_t> find(std::string_view name) const = 0;
  // After turning and resampling.
  virtual VolumeLayout label_layout(int64_t index) const = 0;

  // Gives a file of the case that is damaged or gone. If there is none, the case can be opened. Throws if one has been
  // edited since the job first read it, or if the whole set is out of reach.
  virtual std::optional<SkippedFile> check(int64_t index) const = 0;
  virtual PreparedCase open(int64_t index) const = 0;

  // The rest needs no preparation.
  virtual const VolumeOptions& options() const = 0;
  // What the set's description or its layout calls the channels, such as "CT". Empty if neither does.
  virtual std::vector<std::string> channel_names() const = 0;
  // Whether the cases are images of 8-bit grey or RGB.
  virtual bool has_byte_images() const = 0;
  // After turning, before resampling, and without an affine. Empty for a case that is known to be damaged.
  virtual std::optional<Geometry> stored_grid(int64_t index) const = 0;
  // These give each voxel's class, and the image before any clip. They return false if a file turns out damaged.
  virtual bool read_stored_classes(int64_t index, const StoredPlaneSink& sink) const = 0;
  virtual bool read_stored_image(int64_t index, const StoredPlaneSink& sink) const = 0;
  // Differs whenever what those two give does.
  virtual std::string stored_key(int64_t index) const = 0;
};

// A Decathlon, nnU-Net or KiTS19 folder, or one of MLPerf's case_*_x.npy and case_*_y.npy. Reads every header, and the
// labels too unless they are many and dataset.json names the classes. Refuses a set without cases.
std::shared_ptr<const VolumeSet> open_volumes(const Source& source, const std::filesystem::path& folder,
                                              const VolumeOptions& options);
// A folder of images and one of masks, each case a volume of H x 1 x W. Reads every header and every mask.
std::shared_ptr<const VolumeSet> open_masks(const Source& source, const std::filesystem::path& folder,
                                            const VolumeOptions& options);

}  // namespace traind

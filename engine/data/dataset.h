#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/limits.h"
#include "engine/data/fingerprints.h"
#include "engine/data/label_map.h"
#include "engine/data/schema.h"
#include "engine/data/transform.h"

namespace traind {

class Source;

inline constexpr int64_t kMaxVoxelClasses = 256;
// In the masks of a set that has ignored pixels, it stands for those, and is no class.
inline constexpr uint8_t kIgnoredClass = 255;

struct SkippedFile {
  std::string path;
  std::string reason;
};

// How a table is read: the keys of `data` that have these names. Each is empty if it is not known or not used.
struct TableKeys {
  std::string image_column;
  std::vector<std::string> target_columns;
  std::map<std::string, std::vector<std::string>> input_columns;
  std::string root;
  std::string label_separator;
  std::string group_column;
  // Whether a column such as "split" decides what is validated on, and leaves the test rows out.
  bool follows_split = false;
};

// The stored bytes of a sample.
struct StoredRange {
  // The file's number within the set.
  int64_t file = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// What opening a data set found.
struct DatasetInfo {
  int64_t samples = 0;
  // One sample, as it is stored.
  Schema schema;
  // The outputs that a model needs for it: one more than the largest label, or the number of tags or values.
  int64_t outputs = 0;
  // The names of the classes, tags or values. Empty where they only have numbers.
  std::vector<std::string> classes;
  // The value that each class has in masks. Empty if the set has no masks, or no files, or if only `labels` can say it.
  std::vector<int32_t> label_values;
  // For boxes: the id that each class has in the annotations, and the most boxes that a photo has.
  std::vector<int32_t> category_ids;
  int64_t most_boxes = 0;
  // How the masks of a VolumeSet are read.
  LabelMap labels;
  // Whether its masks may hold kIgnoredClass.
  bool has_ignored = false;
  // The statistics of all pixels, where white is 1. Only a format that is cheap to measure sets them.
  double mean = 0;
  double deviation = 0;
  // Damaged files, which `samples` does not count.
  std::vector<SkippedFile> skipped;
  std::vector<std::string> warnings;
  // A chunk is the run of samples that has one fingerprint. The last may be shorter.
  int64_t samples_per_chunk = 1;
  // For each sample, whether the set itself marks it for validation. Empty if it marks none.
  std::vector<bool> held_out;
  // Whether a set of boxes followed a split of its own.
  bool follows_split = false;
  // Whether its samples follow each other in large files, so that an epoch is shuffled by runs and within windows.
  bool is_sharded = false;
  // For a table: the keys that it was read with, whether they were given or found.
  TableKeys table;
};

// Holds one thread's buffers. Must not outlive its data set.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  // Fills every field of the schema, with images and masks in the transform's extents. Applies the transform up to its
  // noise, and leaves the rest to the loader. The result depends on `index` and `random` alone. If the sample's file is
  // damaged, returns that file and leaves the tensors in any state. Other failures throw.
  virtual std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) = 0;
  // Likewise, for a sample that is made of parts of several. Only a reader of boxes uses more than the first.
  virtual std::optional<SkippedFile> read_mosaic(std::span<const int64_t> indices, Random& random,
                                                 const Sample& sample) {
    return read(indices.front(), random, sample);
  }
};

// Numbered samples. Thread-safe.
class Dataset {
 public:
  virtual ~Dataset() = default;

  const DatasetInfo& info() const { return info_; }
  // What users call the sample: a photo's path within the set, a case's name, or else its number.
  virtual std::string name(int64_t index) const { return std::to_string(index); }
  // The sample's name for another way in which users write it, such as without its extension. Empty if there is none.
  virtual std::optional<std::string> resolve_name(std::string_view /*written*/) const { return std::nullopt; }
  virtual std::unique_ptr<SampleReader> reader(const Transform& transform) const = 0;

  // The sample's class, below `outputs`. 0 where a sample does not have one class.
  virtual int32_t class_of(int64_t /*index*/) const { return 0; }
  // Fills the sample's label, tags or values, whichever the schema has, and decodes no image. A mask is left alone.
  virtual void read_targets(int64_t index, const Sample& sample) const;
  // The numbers of the sample's tags, rising. Only for a set that has tags.
  virtual std::vector<int32_t> tags_of(int64_t index) const;
  // Empty unless the set has boxes.
  virtual PhotoBoxes boxes_of(int64_t /*index*/) const { return {}; }
  // The photo's id in COCO annotations, or else its index. COCO's scores rank boxes of equal score by it.
  virtual int64_t image_id_of(int64_t index) const { return index; }
  // Samples of one group, such as a patient's, have the same key in every set. Empty if the set has no groups.
  virtual std::optional<uint64_t> group_of(int64_t /*index*/) const { return std::nullopt; }
  // Samples with the same stored input have the same key at every effort, and no others have at kWhole.
  virtual uint64_t copy_key(int64_t index, Effort /*effort*/) const { return index; }

  // A set whose samples can be fetched ahead says where they lie. For any other, the source is null.
  virtual const Source* source() const { return nullptr; }
  // All that reading the sample takes from the source.
  virtual StoredRange range_of(int64_t /*index*/) const { return {}; }
  virtual std::filesystem::path path_of_file(int64_t /*file*/) const { return {}; }

  // Opening the set gives each chunk its stamp. There are none if it has no files.
  Fingerprints& fingerprints() const { return fingerprints_; }
  // Reads all that the chunk's own files hold of its samples now, any labels included.
  virtual uint64_t hash_chunk(int64_t /*chunk*/) const { return 0; }
  // A hash of the chunk's targets, if neither its name nor its files hold them.
  virtual std::optional<uint32_t> hash_targets(int64_t /*chunk*/) const { return std::nullopt; }
  // To be called with each read of a chunk. Hashes it the first time, and whenever its stamp has moved. Throws
  // kFailedPrecondition if it is no longer what was read before.
  void check_unchanged(int64_t chunk, Stamp now) const;

  // The memory that it holds beside its fingerprints, and the most that this many readers add.
  virtual int64_t bytes() const { return 0; }
  virtual int64_t reader_bytes(const Transform& transform, int readers) const = 0;

 protected:
  DatasetInfo info_;

 private:
  mutable Fingerprints fingerprints_;
};

// All or part of a data set, in its order. Copies share their memory.
class Subset {
 public:
  explicit Subset(std::shared_ptr<const Dataset> dataset) : dataset_(std::move(dataset)) {}
  Subset(std::shared_ptr<const Dataset> dataset, std::vector<int32_t> indices);

  const Dataset& dataset() const { return *dataset_; }
  int64_t size() const { return indices_ ? std::ssize(*indices_) : dataset_->info().samples; }
  // The sample's index in the data set.
  int64_t operator[](int64_t position) const { return indices_ ? (*indices_)[position] : position; }
  int64_t index_bytes() const { return indices_ ? size() * int64_t{sizeof(int32_t)} : 0; }

 private:
  std::shared_ptr<const Dataset> dataset_;
  std::shared_ptr<const std::vector<int32_t>> indices_;
};

inline void store_label(int32_t label, const Sample& sample) { sample.view<int32_t>(fields::kLabel).front() = label; }

}  // namespace traind

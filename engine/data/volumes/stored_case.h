#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/cache_hold.h"
#include "engine/data/fingerprints.h"
#include "engine/data/masks/census.h"
#include "engine/data/volumes/cases.h"
#include "engine/data/volumes/prepared_case.h"
#include "engine/data/volumes/volume_set.h"

namespace traind {

// One case of a set: its files, and what the cache holds of them. Its const methods are thread-safe.
class StoredCase {
 public:
  // What all of a set's cases have in common. It must outlive them.
  struct Context {
    std::shared_ptr<const Source> source;
    std::filesystem::path folder;
    VolumeOptions options;
    bool is_preprocessed = true;
    bool has_images = false;
    // On the cases' entries in the cache.
    mutable CacheHold hold{options.cache, CacheKind::kVolumes};
  };

  // Reads the headers.
  StoredCase(const CaseFiles& files, const Context& context);
  // A case that is gone, and only keeps its number.
  StoredCase(const std::string& name, const Context& context);

  // Again, if the context's channels have changed.
  void read_headers();

  const std::string& name() const { return name_; }
  const std::string& image_path() const { return files_.front().path; }
  const std::string& labels_path() const { return files_.back().path; }
  // Set once one of its files has been found damaged or gone. It then has only a name and a layout.
  const std::optional<SkippedFile>& damage() const { return damage_; }
  void give_up(const SkippedFile& damage) { damage_ = damage; }

  int64_t channels() const;
  int64_t image_files() const { return std::ssize(images()); }
  // Whether it is an image of 8-bit grey or RGB.
  bool is_byte_image() const;
  int64_t stored_voxels() const { return voxels_in(files_.front().geometry.extent); }
  std::string orientation() const { return orientation_of(files_.front().geometry); }
  // Whether the affines say that pairing the voxels by their indices is wrong.
  bool is_misaligned() const;
  // Whether EXIF turns its image otherwise than its mask, and their sizes would match as they are stored too.
  bool is_turned_ambiguously() const;

  // Settles the grid that the model sees it on, once the context has its orientation. Refuses files that do not lie on
  // the image's voxels.
  void place();
  VolumeLayout label_layout() const { return {.extent = extent_, .reversed = reversed_}; }

  // For a volume, and for an image.
  LabelValues scan_labels();
  Census take_census();

  // As VolumeSet's, once the case is placed and the context has its labels.
  std::optional<Geometry> stored_grid() const;
  bool read_classes(const StoredPlaneSink& sink) const;
  bool read_image(const StoredPlaneSink& sink) const;
  std::string stored_key() const;

  // Of all its files, when their headers were read. Empty if it is damaged.
  Stamp first_stamp() const;
  // As they are now. Returns the file that is gone instead, if one is.
  std::optional<SkippedFile> read_stamp(Stamp& stamp) const;
  // Throws kDataLoss if it is damaged.
  uint64_t hash() const;
  // As Dataset::copy_key.
  uint64_t copy_key(Effort effort) const;

  // Once the context has its labels, the first holds what the cache has of it, and the second then makes the rest.
  void hold_entries();
  void prepare();
  int64_t preparation_bytes() const;
  // The most disk space that its entries take.
  int64_t cache_bytes() const;
  PreparedCase open() const;

 private:
  struct Part {
    std::string path;
    // As VolumeFile::detached_path. The stamp and the hash are then of both files.
    std::string detached_path;
    Stamp stamp;
    VolumeLayout layout;
    Geometry geometry;
    Turn turn;
    SampleType sample_type = SampleType::kF32;
    int exif_orientation = 1;
    // What reading it holds.
    int64_t bytes = 0;
    // Of the content that the cache's entries were made from.
    uint64_t hash = 0;
  };

  template <typename Read>
  auto reading(const std::string& path, const Read& read) const;
  SkippedFile as_gone() const;
  std::span<const Part> images() const { return std::span(files_).first(files_.size() - 1); }
  Stamp with_detached(Stamp stamp, const Part& part) const;
  uint64_t hash_now(const std::string& path) const;
  uint64_t hash_now(const Part& part) const;
  std::unique_ptr<VolumeFile> open_volume(const Part& part) const;
  void read(const Part& part, const std::function<void(VolumeFile&)>& use) const;
  // Gives `use` what fills each next plane with its classes.
  void with_classes(const std::function<void(const PlaneSink& read_plane)>& use) const;
  void require_same_size(const Part& part) const;
  void note_damage(const std::function<void()>& action);
  std::string image_entry() const;
  std::string labels_entry(std::string_view extension) const;
  File open_entry(const std::string& name) const;
  // The most that each entry's file has.
  int64_t image_bytes() const;
  int64_t labels_bytes() const;
  int64_t foreground_bytes() const;

  const Context* context_;
  std::string name_;
  // The image's, and last the labels'.
  std::vector<Part> files_;
  Extent extent_{1, 1, 1};
  bool reversed_ = false;
  std::optional<SkippedFile> damage_;
};

}  // namespace traind

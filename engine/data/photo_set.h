#pragma once

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <mutex>

#include "engine/data/dataset.h"
#include "engine/data/image.h"
#include "engine/data/source.h"

namespace traind {

class PhotoCache;

// What a photo's header tells of how it must be read. A set holds this for each of its photos.
struct PhotoTraits {
  static PhotoTraits of(const Image::Header& header);
  bool operator==(const PhotoTraits&) const = default;

  // The size of the upright photo. Both are 0 if its header cannot be read.
  uint16_t width = 0;
  uint16_t height = 0;
  Image::Planes planes = Image::Planes::kNone;
  uint8_t pixel_bytes : 4 = 0;
  bool has_alpha : 1 = false;
  bool has_16_bits : 1 = false;
  // Whether it is stored on its side, and whether its decoder can shrink it.
  bool is_turned : 1 = false;
  bool shrinks : 1 = false;
};

// Samples that are image files, which it gives as u8 with 1 or 3 channels.
// Its readers decode within one pool of memory: each adds a share that suits a typical
// image, and the set adds what the costliest image needs beyond that. A reader waits while its image does not fit.
class PhotoSet : public Dataset {
 public:
  std::unique_ptr<SampleReader> reader(const Transform& transform) const final;
  // One that gives the same bits through a cache, which must be for the same transform and outlive it.
  std::unique_ptr<SampleReader> reader(const Transform& transform, PhotoCache& cache) const;
  int64_t bytes() const final { return listing_bytes() + most_bytes_ - share_bytes(); }
  int64_t reader_bytes(const Transform& transform, int readers) const final;

  virtual std::filesystem::path path_of(int64_t index) const = 0;
  // Throws kDataLoss for a file that is to be skipped.
  virtual File open(int64_t index) const = 0;
  virtual PhotoTraits traits(int64_t /*index*/) const { return {}; }

 protected:
  PhotoSet() { info_.schema = labelled_image({DType::kU8, {0, 0, 3}}); }

  virtual int64_t listing_bytes() const = 0;
  // The most memory that a file from `open` holds.
  virtual int64_t open_file_bytes() const { return 0; }

  // Makes room to decode such an image. Thread-safe.
  void plan_for(const Image::Header& header);

 private:
  class Reader;
  class Lease;

  int64_t share_bytes() const;

  int64_t most_bytes_ = 0;
  int64_t longest_side_ = 0;
  int64_t headers_read_ = 0;
  int64_t total_bytes_ = 0;

  mutable std::mutex mutex_;
  mutable std::condition_variable returned_;
  // What is being decoded, less the readers' shares.
  mutable int64_t drawn_bytes_ = 0;
};

// Photos without labels, for prediction. Every file is a sample, in this order, and its label is its index. One that
// cannot be read is reported when it is read, so this never refuses.
std::shared_ptr<const Dataset> open_photos(const Source& source, const std::vector<std::filesystem::path>& files);

// Whether a file of this name is meant to be a photo, even one of a kind that is not read.
bool has_photo_extension(std::string_view name);

// Runs `read`, and gives the reason if the image is at fault.
std::optional<SkippedFile> damage_in(const std::filesystem::path& path, const std::function<void()>& read);

}  // namespace traind

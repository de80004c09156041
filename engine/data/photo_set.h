#pragma once

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <mutex>

#include "engine/data/dataset.h"
#include "engine/data/picture.h"
#include "engine/data/roots.h"

namespace traind {

// Samples that are image files. Its readers decode within one pool of memory: each adds a share that suits a typical
// image, and the set adds what the costliest image needs beyond that. A reader waits while its image does not fit.
class PhotoSet : public Dataset {
 public:
  std::unique_ptr<SampleReader> reader(const Transform& transform) const final;
  int64_t bytes() const final { return listing_bytes() + most_bytes_ - share_bytes(); }
  int64_t reader_bytes(const Transform& transform, int readers) const final;

  // Throws kDataLoss for a file that is to be skipped.
  virtual File open(int64_t index) const = 0;

 protected:
  PhotoSet() { info_.input = {DType::kU8, {0, 0, 3}}; }

  virtual std::filesystem::path path_of(int64_t index) const = 0;
  virtual int64_t listing_bytes() const = 0;

  // Makes room to decode such an image. Thread-safe.
  void plan_for(const Picture::Header& header);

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

// Runs `read`, and gives the reason if the image is at fault.
std::optional<SkippedFile> damage_in(const std::filesystem::path& path, const std::function<void()>& read);

}  // namespace traind

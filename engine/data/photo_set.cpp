#include "engine/data/photo_set.h"

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/renderer.h"

namespace traind {

namespace fs = std::filesystem;

// Takes bytes from the pool for as long as it lives, or lends them if they are negative.
class PhotoSet::Lease {
 public:
  Lease(const PhotoSet& set, int64_t bytes) : set_(set), bytes_(bytes) {
    std::unique_lock lock(set.mutex_);
    const int64_t limit = set.most_bytes_ - set.share_bytes();
    set.returned_.wait(lock, [&] { return bytes <= 0 || set.drawn_bytes_ + bytes <= limit; });
    set.drawn_bytes_ += bytes;
  }
  Lease(const Lease&) = delete;
  ~Lease() {
    const std::scoped_lock lock(set_.mutex_);
    set_.drawn_bytes_ -= bytes_;
    set_.returned_.notify_all();
  }

 private:
  const PhotoSet& set_;
  int64_t bytes_;
};

class PhotoSet::Reader final : public SampleReader {
 public:
  Reader(const PhotoSet& set, const Transform& transform)
      : set_(set), share_(set, -set.share_bytes()), renderer_(transform) {}

  std::optional<SkippedFile> read(int64_t index, Random& random, std::span<std::byte> input,
                                  std::span<std::byte> target) override {
    const Photo photo = set_.photo(index);
    store_label(photo.label, target);
    return damage_in(photo.path, [&] {
      std::optional<Lease> lease;  // Outlives the picture and its buffers.
      const std::unique_ptr<Picture> picture = open_picture(set_.open(photo.path));
      const int64_t needed = Renderer::bytes(picture->header());
      if (needed > set_.most_bytes_) {
        fail(ErrorCode::kDataLoss, "it takes {} to decode, and the plan allows {}; save it smaller",
             format_bytes(needed), format_bytes(set_.most_bytes_));
      }
      lease.emplace(set_, needed);
      renderer_.render(*picture, random, view_as<uint8_t>(input));
    });
  }

 private:
  const PhotoSet& set_;
  Lease share_;
  Renderer renderer_;
};

PhotoSet::PhotoSet(DataRoots roots) : roots_(std::move(roots)) { info_.input = {DType::kU8, {0, 0, 3}}; }

std::unique_ptr<SampleReader> PhotoSet::reader(const Transform& transform) const {
  return std::make_unique<Reader>(*this, transform);
}

int64_t PhotoSet::reader_bytes(const Transform& transform, int readers) const {
  constexpr int64_t kOpenPictureBytes = 192 << 10;  // While it waits for the pool.
  return readers * (Renderer::bytes(transform) + kOpenPictureBytes + share_bytes());
}

int64_t PhotoSet::plan_for(const fs::path& path) {
  const int64_t bytes = Renderer::bytes(open_picture(open(path))->header());
  allow(bytes);
  ++headers_read_;
  total_bytes_ += bytes;
  return bytes;
}

// Where images are costly, about a quarter of the readers decode at once.
int64_t PhotoSet::share_bytes() const {
  constexpr int64_t kSmallShare = 4 << 20;
  const int64_t mean = total_bytes_ / std::max<int64_t>(headers_read_, 1);
  return std::min({most_bytes_, 2 * mean, std::max(kSmallShare, mean / 4)});
}

std::optional<SkippedFile> damage_in(const fs::path& path, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    return SkippedFile{path.string(), error.what()};
  }
  return std::nullopt;
}

namespace {

class PhotoList final : public PhotoSet {
 public:
  PhotoList(DataRoots roots, const std::vector<fs::path>& files) : PhotoSet(std::move(roots)) {
    info_.samples = info_.outputs = std::ssize(files);
    files_.reserve(files.size());
    for (const fs::path& file : files) {
      damage_in(file, [&] { plan_for(file); });  // Reading it will report the damage.
      files_.push_back(file.string());
    }
  }

  std::string name(int64_t index) const override { return files_[index]; }

 private:
  Photo photo(int64_t index) const override { return {files_[index], static_cast<int32_t>(index)}; }

  int64_t listing_bytes() const override {
    constexpr int64_t kPerFile = sizeof(std::string) + 24;  // With the heap's overhead.
    int64_t total = 0;
    for (const std::string& file : files_) total += kPerFile + file.size();
    return total;
  }

  // One missing file does not cost the others their predictions.
  File open(const fs::path& path) const override {
    try {
      return roots().open(path);
    } catch (const Error& error) {
      throw Error(ErrorCode::kDataLoss, error.what());
    }
  }

  std::vector<std::string> files_;
};

}  // namespace

std::shared_ptr<const Dataset> open_photos(const DataRoots& roots, const std::vector<fs::path>& files) {
  return std::make_shared<PhotoList>(roots, files);
}

}  // namespace traind

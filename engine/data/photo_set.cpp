#include "engine/data/photo_set.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/boxes/box_renderer.h"
#include "engine/data/cached_renderer.h"

namespace traind {

namespace fs = std::filesystem;

PhotoTraits PhotoTraits::of(const Image::Header& header) {
  const bool is_turned = header.orientation > 4;
  return {.width = static_cast<uint16_t>(is_turned ? header.height : header.width),
          .height = static_cast<uint16_t>(is_turned ? header.width : header.height),
          .planes = header.planes,
          .pixel_bytes = static_cast<uint8_t>(header.pixel_bytes()),
          .has_alpha = header.alpha != Image::Alpha::kNone,
          .has_16_bits = header.bits == 16,
          .is_turned = is_turned,
          .shrinks = header.most_shrink > 1};
}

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
  Reader(const PhotoSet& set, const Transform& transform, PhotoCache* cache)
      : set_(set), cache_(cache), share_(set, -set.share_bytes()), renderer_(transform) {
    if (transform.boxes) box_renderer_.emplace(transform, set.info().most_boxes);
  }

  std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) override {
    return read_mosaic({&index, 1}, random, sample);
  }

  std::optional<SkippedFile> read_mosaic(std::span<const int64_t> indices, Random& random,
                                         const Sample& sample) override {
    set_.read_targets(indices.front(), sample);
    if (box_renderer_) return read_tiles(indices, random, sample);
    return with_photo(indices.front(), [&](OpenPhoto& photo, PhotoCache* cache) {
      const std::span out = sample.view<uint8_t>(fields::kImage);
      cache == nullptr ? renderer_.render(*photo.image, random, out)
                       : render_cached(*cache, renderer_, photo, random, out);
    });
  }

 private:
  // The cache may be null.
  using Render = std::function<void(OpenPhoto&, PhotoCache*)>;

  std::optional<SkippedFile> read_tiles(std::span<const int64_t> indices, Random& random, const Sample& sample) {
    const std::vector<Box> tiles = box_renderer_->start(std::ssize(indices), random, sample);
    for (size_t part = 0; part < tiles.size(); ++part) {
      std::optional<SkippedFile> skipped = with_photo(indices[part], [&](OpenPhoto& photo, PhotoCache* cache) {
        PhotoBoxes boxes = set_.boxes_of(photo.index);
        if (const PhotoTraits now = PhotoTraits::of(photo.image->header());
            now.width != boxes.width || now.height != boxes.height) {
          fail_changed(photo, fmt::format("it has {} x {} pixels, and had {} x {}", now.width, now.height, boxes.width,
                                          boxes.height));
        }
        box_renderer_->add(std::move(boxes), photo.image->header().most_shrink, tiles[part], random, sample,
                           [&](int shrink, const std::function<void(Image&)>& read) {
                             cache == nullptr ? read(*photo.image) : read_cached(*cache, photo, shrink, read);
                           });
      });
      if (skipped) return skipped;
    }
    box_renderer_->finish(random, sample);
    return std::nullopt;
  }

  // Opens the photo, and renders it within the pool. Gives the reason if it is damaged.
  std::optional<SkippedFile> with_photo(int64_t index, const Render& render) {
    Stamp stamp;
    std::optional<SkippedFile> skipped = damage_in(set_.path_of(index), [&] {
      const File file = set_.open(index);
      stamp = stamp_of(file);
      std::optional<Lease> lease;  // Outlives the image and its buffers.
      OpenPhoto photo{.index = index, .file = file, .buffer = buffer_};
      photo.reopen();
      const int64_t needed = Renderer::bytes(photo.image->header());
      if (needed > set_.most_bytes_) {
        fail_changed(photo, fmt::format("it takes {} to decode, and the plan allows {}", format_bytes(needed),
                                        format_bytes(set_.most_bytes_)));
      }
      lease.emplace(set_, needed);
      render_unchanged(photo, stamp, render);
    });
    // If what was hashed is itself damaged, repairing it is no edit.
    Fingerprints& fingerprints = set_.fingerprints();
    if (skipped && fingerprints.size() > 0 && fingerprints.get(index).stamp == stamp) fingerprints.set(index, {stamp});
    return skipped;
  }

  void render_unchanged(OpenPhoto& photo, Stamp stamp, const Render& render) {
    Fingerprints& fingerprints = set_.fingerprints();
    if (fingerprints.size() == 0) return render(photo, nullptr);
    const Fingerprint known = fingerprints.get(photo.index);
    photo.hash = known.hash != 0 && known.stamp == stamp ? known.hash : hash_of(photo.file);
    render(photo, cache_);
    // This comes last, as a file that was damaged meanwhile is only skipped.
    if (known.hash == 0 && fingerprints.get(photo.index).hash == 0) fingerprints.set(photo.index, {stamp, photo.hash});
    set_.check_unchanged(photo.index, stamp);
  }

  // It is an edit if the job has read the photo before, and damage otherwise.
  [[noreturn]] void fail_changed(const OpenPhoto& photo, std::string_view how) const {
    if (set_.fingerprints().size() > 0) set_.check_unchanged(photo.index, stamp_of(photo.file));
    fail(ErrorCode::kDataLoss, "it has changed since the scan: {}", how);
  }

  const PhotoSet& set_;
  PhotoCache* cache_;
  Lease share_;
  Renderer renderer_;
  std::optional<BoxRenderer> box_renderer_;
  std::vector<uint8_t> buffer_;
};

std::unique_ptr<SampleReader> PhotoSet::reader(const Transform& transform) const {
  return std::make_unique<Reader>(*this, transform, nullptr);
}

std::unique_ptr<SampleReader> PhotoSet::reader(const Transform& transform, PhotoCache& cache) const {
  return std::make_unique<Reader>(*this, transform, &cache);
}

int64_t PhotoSet::reader_bytes(const Transform& transform, int readers) const {
  constexpr int64_t kOpenImageBytes = 192 << 10;  // With the buffer for the cache, while it waits for the pool.
  return readers *
         (Renderer::bytes(transform) + Renderer::squashing_bytes(transform, longest_side_) +
          BoxRenderer::bytes(transform, info_.most_boxes) + kOpenImageBytes + open_file_bytes() + share_bytes());
}

void PhotoSet::plan_for(const Image::Header& header) {
  const int64_t bytes = Renderer::bytes(header);
  const std::scoped_lock lock(mutex_);
  most_bytes_ = std::max(most_bytes_, bytes);
  longest_side_ = std::max({longest_side_, header.width, header.height});
  ++headers_read_;
  total_bytes_ += bytes;
}

// Where images are costly, about a quarter of the readers decode at once.
int64_t PhotoSet::share_bytes() const {
  constexpr int64_t kSmallShare = 4 << 20;
  const int64_t mean = total_bytes_ / std::max<int64_t>(headers_read_, 1);
  return std::min({most_bytes_, 2 * mean, std::max(kSmallShare, mean / 4)});
}

bool has_photo_extension(std::string_view name) {
  constexpr auto kExtensions =
      std::to_array<std::string_view>({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif",
                                       ".tiff", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm"});
  const std::string_view own = name.substr(std::min(name.rfind('.'), name.size()));
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::any_of(kExtensions,
                             [&](std::string_view known) { return std::ranges::equal(own, known, {}, lower); });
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
  PhotoList(const Source& source, const std::vector<fs::path>& files)
      : source_(source.share()), files_(files.begin(), files.end()), traits_(files.size()) {
    info_.samples = info_.outputs = std::ssize(files);
    for (int64_t index = 0; index < info_.samples; ++index) {
      // Reading it will report any damage.
      damage_in(files[index], [&] {
        const Image::Header header = open_image(open(index))->header();
        plan_for(header);
        traits_[index] = PhotoTraits::of(header);
      });
    }
  }

  std::string name(int64_t index) const override { return files_[index]; }
  int32_t class_of(int64_t index) const override { return static_cast<int32_t>(index); }
  PhotoTraits traits(int64_t index) const override { return traits_[index]; }
  // Only the size, for letterboxing.
  PhotoBoxes boxes_of(int64_t index) const override { return {traits_[index].width, traits_[index].height}; }

  // One missing file does not cost the others their predictions.
  File open(int64_t index) const override {
    try {
      return source_->open(files_[index]);
    } catch (const Error& error) {
      throw Error(ErrorCode::kDataLoss, error.what());
    }
  }

 private:
  fs::path path_of(int64_t index) const override { return files_[index]; }

  int64_t listing_bytes() const override {
    constexpr int64_t kPerFile = sizeof(std::string) + sizeof(PhotoTraits) + 24;  // With the heap's overhead.
    int64_t total = 0;
    for (const std::string& file : files_) total += kPerFile + file.size();
    return total;
  }

  std::shared_ptr<const Source> source_;
  std::vector<std::string> files_;
  std::vector<PhotoTraits> traits_;
};

}  // namespace

std::shared_ptr<const Dataset> open_photos(const Source& source, const std::vector<fs::path>& files) {
  return std::make_shared<PhotoList>(source, files);
}

}  // namespace traind

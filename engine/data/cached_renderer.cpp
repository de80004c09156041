#include "engine/data/cached_renderer.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "engine/data/bands.h"

namespace traind {
namespace {

using Content = CacheSlot::Content;

struct DamagedSlot {};

// The image that a slot has in bands, which must be read at the scale that it was written at.
class CachedImage final : public Image, private BandReader {
 public:
  CachedImage(const Header& header, const CacheSlot& slot) : slot_(slot) { header_ = header; }

  void start(const Window& window) override {
    const BandLayout layout = BandLayout::of(header_, window.shrink);
    const int64_t first = window.top / layout.rows();
    slot_.prefetch(first, (window.top + window.height - 1) / layout.rows() - first + 1);
    rows_.emplace(layout, static_cast<BandReader&>(*this), window);
  }
  const uint8_t* next_row() override { return rows_->next_row(); }
  void finish() override {}

 private:
  void read(int64_t index, int64_t /*left*/, int64_t /*right*/, uint8_t* band) override {
    if (!slot_.read(index, band)) throw DamagedSlot();
  }

  const CacheSlot& slot_;
  std::optional<BandRows> rows_;
};

// Gives the rows of another image, and writes all of that to a slot on the way.
class FillingImage final : public Image, private BandReader {
 public:
  // Takes the photo's image.
  FillingImage(OpenPhoto& photo, const CacheSlot& slot)
      : source_(std::move(photo.image)), slot_(slot), buffer_(photo.buffer) {
    header_ = source_->header();
  }

  void start(const Window& window) override {
    layout_ = BandLayout::of(header_, window.shrink);
    if (layout_.is_packed()) {
      source_->start({.shrink = window.shrink,
                      .width = layout_.width,
                      .height = layout_.height,
                      .drops_alpha = window.drops_alpha});
    } else {
      planes_ = source_->read_planes();
    }
    writer_.emplace(slot_, layout_.count(), buffer_);
    rows_.emplace(layout_, static_cast<BandReader&>(*this), window);
  }
  const uint8_t* next_row() override { return rows_->next_row(); }
  void finish() override {
    while (next_band_ < layout_.count()) pass_band(nullptr);
    source_->finish();
  }

  bool is_written() const { return writer_->is_done(); }

 private:
  void read(int64_t index, int64_t /*left*/, int64_t /*right*/, uint8_t* band) override {
    while (next_band_ < index) pass_band(nullptr);
    pass_band(band);
  }

  void pass_band(uint8_t* copy) {
    uint8_t* const band = writer_->next();
    if (planes_ != nullptr) {
      planes_->read(next_band_, 0, layout_.width, band);
    } else {
      const int64_t rows = std::min(layout_.rows(), layout_.height - next_band_ * layout_.rows());
      for (int64_t row = 0; row < rows; ++row)
        std::memcpy(band + row * layout_.pitch(), source_->next_row(), layout_.pitch());
      std::fill(band + rows * layout_.pitch(), band + layout_.bytes(), 0);
    }
    if (copy != nullptr) std::memcpy(copy, band, layout_.bytes());
    writer_->add();
    ++next_band_;
  }

  const std::unique_ptr<Image> source_;
  const CacheSlot& slot_;
  std::vector<uint8_t>& buffer_;
  BandLayout layout_;
  BandReader* planes_ = nullptr;
  int64_t next_band_ = 0;
  std::optional<CacheSlot::Writer> writer_;
  std::optional<BandRows> rows_;
};

// A slot's key has the hash, so it must not vouch for the pixels of a file that was edited while it was decoded.
void seal(PhotoCache& cache, const CacheSlot& slot, const OpenPhoto& photo, Content content) {
  if (hash_of(photo.file) == photo.hash && !slot.seal(content)) cache.note_failed_write();
}

// False if the slot is damaged.
bool read_slot(const Image::Header& header, const CacheSlot& slot, const std::function<void(Image&)>& read) {
  try {
    CachedImage image(header, slot);
    read(image);
    return true;
  } catch (const DamagedSlot&) {
    return false;
  }
}

// Both return whether the photo was spared decoding.

bool read_bands(PhotoCache& cache, OpenPhoto& photo, int shrink, const std::function<void(Image&)>& read) {
  const Image::Header header = photo.image->header();
  const std::optional slot = cache.slot(photo.index, header, shrink, photo.hash);
  const Content content = slot ? slot->content() : Content::kNoPixels;
  if (content == Content::kPixels && read_slot(header, *slot, read)) return true;
  if (content != Content::kNoPixels && cache.may_write()) {
    try {
      FillingImage image(photo, *slot);
      read(image);
      image.is_written() ? seal(cache, *slot, photo, Content::kPixels) : cache.note_failed_write();
      return false;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDataLoss) throw;
    }
    // Damage may show in only some crops of a photo, so a damaged one is left to the decoder for good.
    seal(cache, *slot, photo, Content::kNoPixels);
    photo.reopen();
  }
  read(*photo.image);
  return false;
}

bool render_centre_crop(PhotoCache& cache, Renderer& renderer, OpenPhoto& photo, Random& random,
                        std::span<uint8_t> out) {
  const std::optional<CacheSlot> slot = cache.slot(photo.index, photo.image->header(), 1, photo.hash);
  const bool is_hit = slot && slot->content() == Content::kPixels && slot->read(0, out.data());
  if (!is_hit) {
    renderer.crop_centre(*photo.image, out);
    if (slot && cache.may_write()) {
      slot->write(out.data()) ? seal(cache, *slot, photo, Content::kPixels) : cache.note_failed_write();
    }
  }
  renderer.flip_and_augment(random, out);
  return is_hit;
}

}  // namespace

void OpenPhoto::reopen() {
  image.reset();
  image = open_image(file.share());
}

void render_cached(PhotoCache& cache, Renderer& renderer, OpenPhoto& photo, Random& random, std::span<uint8_t> out) {
  if (!renderer.transform().crop_scale)
    return cache.count_read(render_centre_crop(cache, renderer, photo, random, out));
  const Random first_draws = random;
  read_cached(cache, photo, renderer.shrink_for(photo.image->header(), random), [&](Image& image) {
    random = first_draws;
    renderer.render(image, random, out);
  });
}

void read_cached(PhotoCache& cache, OpenPhoto& photo, int shrink, const std::function<void(Image&)>& read) {
  cache.count_read(read_bands(cache, photo, shrink, read));
}

}  // namespace traind

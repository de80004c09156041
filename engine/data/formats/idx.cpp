// MNIST's format, plain or gzipped, held in memory. It gives u8 with 1 or 3 channels.

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/cells.h"
#include "engine/data/format.h"
#include "engine/data/renderer.h"
#include "engine/data/volumes/byte_stream.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kUnsignedBytes = 0x0800;
constexpr int64_t kMaxBytes = int64_t{4} << 30;
constexpr int64_t kMostDeflateRatio = 1032;

// An idx file of bytes, read whole.
class IdxArray {
 public:
  IdxArray(const File& file, int rank, std::string_view contents)
      : path_(file.path().string()), version_(stamp_of(file).version) {
    const bool is_compressed = is_gzip_at(file, 0);
    ByteStream stream(file, 0, is_compressed);
    if (file.size() == 0) refuse("{} is empty", path_);
    if (read_number(stream) != kUnsignedBytes + rank) {
      refuse("{} is not an idx file of {}: those hold unsigned bytes on {} axes", path_, contents, rank);
    }
    double claimed = 1;
    for (int axis = 0; axis < rank; ++axis) {
      shape_.push_back(read_number(stream));
      claimed *= shape_.back();
    }
    if (claimed == 0) refuse("{} holds no {}: its shape is {}", path_, contents, to_string(shape_));
    if (claimed > file.size() * (is_compressed ? kMostDeflateRatio : 1)) {
      refuse("{} is truncated: its header claims the shape {}, and it has {}", path_, to_string(shape_),
             format_bytes(file.size()));
    }
    if (claimed > kMaxBytes || shape_[0] > INT32_MAX) {
      refuse("{} has the shape {}, and the limit for idx is {}; use npy", path_, to_string(shape_),
             format_bytes(kMaxBytes));
    }
    // Left untouched, so that only what the file really holds becomes resident.
    bytes_ = std::make_unique_for_overwrite<uint8_t[]>(shape_.count());
    constexpr int64_t kPartBytes = 1 << 30;  // zlib counts in 32 bits.
    for (int64_t done = 0; done < shape_.count(); done += kPartBytes) {
      read(stream, {&bytes_[done], static_cast<size_t>(std::min(kPartBytes, shape_.count() - done))});
    }
    std::array<uint8_t, 1> beyond{};
    read_some(stream, beyond);  // Reaching the end verifies the checksum.
  }

  const Shape& shape() const { return shape_; }
  std::span<const uint8_t> values() const { return {bytes_.get(), static_cast<size_t>(shape_.count())}; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(bytes_.get()), values().size()}; }
  Stamp stamp() const { return {shape_.count(), version_}; }

 private:
  int64_t read_some(ByteStream& stream, std::span<uint8_t> into) const {
    try {
      return stream.read_some(std::as_writable_bytes(into));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDataLoss) throw;
      refuse("{} is truncated or damaged: it cannot be decompressed", path_);
    }
  }

  void read(ByteStream& stream, std::span<uint8_t> into) const {
    if (read_some(stream, into) < std::ssize(into))
      refuse("{} is truncated: it holds less than its header claims", path_);
  }

  uint32_t read_number(ByteStream& stream) const {
    std::array<uint8_t, 4> bytes{};
    read(stream, bytes);
    return uint32_t{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
  }

  std::string path_;
  uint64_t version_;
  Shape shape_;
  std::unique_ptr<uint8_t[]> bytes_;
};

fs::path labels_beside(const fs::path& images) {
  std::string name = images.filename().string();
  const size_t word = name.rfind("images");
  if (word == std::string::npos) {
    refuse(
        "cannot tell where the labels of {} are: name the files like train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte",
        images.string());
  }
  name.replace(word, 6, "labels");
  if (const size_t rank = name.rfind("idx3"); rank != std::string::npos) name[rank + 3] = '1';
  return images.parent_path() / name;
}

class GreyImage final : public Image {
 public:
  GreyImage(const Header& header, const uint8_t* pixels) : pixels_(pixels) { header_ = header; }

  void start(const Window& window) override { next_ = window.top * header_.width + window.left; }
  const uint8_t* next_row() override { return pixels_ + std::exchange(next_, next_ + header_.width); }
  void finish() override {}

 private:
  const uint8_t* pixels_;
  int64_t next_ = 0;
};

class Idx final : public Dataset {
 public:
  Idx(const Source& source, const fs::path& path)
      : images_(source.open(path), 3, "images"), labels_(source.open(labels_beside(path)), 1, "labels") {
    const Shape& shape = images_.shape();
    if (labels_.shape()[0] != shape[0]) {
      refuse("{} has {} images, and {} has {} labels", path.string(), shape[0], labels_beside(path).string(),
             labels_.shape()[0]);
    }
    header_ = {.width = shape[2], .height = shape[1], .channels = 1};
    info_ = {.samples = shape[0],
             .schema = labelled_image({DType::kU8, {shape[1], shape[2], 1}}),
             .outputs = std::ranges::max(labels_.values()) + 1,
             .samples_per_chunk = shape[0]};
    measure();
    fingerprints().reset(1);
    fingerprints().set(0, {combined(images_.stamp(), labels_.stamp()), hash_chunk(0)});
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<Reader>(*this, transform);
  }
  int32_t class_of(int64_t index) const override { return labels_.values()[index]; }
  uint64_t copy_key(int64_t index, Effort /*effort*/) const override {
    const int64_t pixels = header_.height * header_.width;
    return hash_of(images_.bytes().substr(index * pixels, pixels));
  }
  uint64_t hash_chunk(int64_t /*chunk*/) const override { return hash_of(labels_.bytes(), hash_of(images_.bytes())); }
  int64_t bytes() const override { return images_.shape().count() + labels_.shape().count(); }
  int64_t reader_bytes(const Transform& transform, int readers) const override {
    return readers * (Renderer::bytes(transform) + Renderer::bytes(header_) +
                      Renderer::squashing_bytes(transform, std::max(header_.width, header_.height)));
  }

 private:
  class Reader final : public SampleReader {
   public:
    Reader(const Idx& set, const Transform& transform)
        : set_(set),
          renderer_(transform),
          as_stored_(transform.shape() == set.info().schema.image().shape && transform.crop_pct == 1 &&
                     !transform.crop_scale && transform.flip == 0 && transform.rand_augment == 0 &&
                     transform.brightness == 0 && transform.noise == 0) {}

    std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) override {
      store_label(set_.labels_.values()[index], sample);
      const std::span image = sample.view<uint8_t>(fields::kImage);
      const uint8_t* pixels = &set_.images_.values()[index * set_.header_.height * set_.header_.width];
      if (as_stored_) {
        std::copy_n(pixels, image.size(), image.begin());
      } else {
        GreyImage stored(set_.header_, pixels);
        renderer_.render(stored, random, image);
      }
      return std::nullopt;
    }

   private:
    const Idx& set_;
    Renderer renderer_;
    bool as_stored_;
  };

  void measure() {
    int64_t sum = 0;
    int64_t squares = 0;
    for (const int value : images_.values()) {
      sum += value;
      squares += value * value;
    }
    const double count = images_.shape().count();
    const double mean = sum / count;
    info_.mean = mean / 255;
    info_.deviation = std::sqrt(std::max(squares / count - mean * mean, 0.0)) / 255;
  }

  IdxArray images_;
  IdxArray labels_;
  Image::Header header_;
};

bool holds_word(const std::string& name, std::string_view word) { return folded(name).find(word) != std::string::npos; }
bool is_named_for_images(const std::string& name) { return holds_word(name, "images") && holds_word(name, "idx3"); }

bool recognises(const Source& source, const fs::path& path) {
  return !source.is_folder(path) && is_named_for_images(path.filename());
}

std::optional<Survey> survey(const Source& source, const fs::path& folder) {
  std::set<std::string> names;
  source.visit(folder, [&](const Source::Entry& entry) {
    if (is_named_for_images(entry.name)) names.insert(entry.name);
  });
  if (names.empty()) return std::nullopt;
  const auto first_with = [&](std::string_view word) {
    const auto found = std::ranges::find_if(names, [&](const std::string& name) { return holds_word(name, word); });
    return found == names.end() ? fs::path() : folder / *found;
  };
  const fs::path train = first_with("train");
  return train.empty() ? Survey{folder / *names.begin()} : Survey{train, first_with("val")};
}

}  // namespace

const FormatDef& idx_format() {
  static const FormatDef format{
      .name = "idx",
      .layout = "a file like MNIST's train-images-idx3-ubyte, with its labels' file beside it",
      .preparation = Preparation::kResize,
      .targets = {fields::kLabel},
      .spatial_axes = 2,
      .recognises = recognises,
      .survey = survey,
      .scan = [](const ScanRequest& request) -> std::shared_ptr<const Dataset> {
        return std::make_shared<Idx>(request.source, request.path);
      },
  };
  return format;
}

}  // namespace traind

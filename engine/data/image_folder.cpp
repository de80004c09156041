#include <algorithm>
#include <array>
#include <cctype>
#include <mutex>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/renderer.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Kind = DataRoots::Kind;

constexpr int kMaxDepth = 32;

// The plan needs the costliest image, and opening a million files is slow. So the scan reads the headers of the first
// files and of the large ones, and allows the rest what no small file of a real photo needs.
constexpr int64_t kHeadersRead = 10'000;
constexpr int64_t kLargeFileBytes = 256 << 10;
constexpr int64_t kUnreadAllowance = 32 << 20;
// Images that take more than this are decoded one at a time.
constexpr int64_t kReaderAllowance = 8 << 20;

bool named_as_image(const std::string& name) {
  constexpr auto kExtensions =
      std::to_array<std::string_view>({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif",
                                       ".tiff", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm"});
  std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::find(kExtensions, extension) != kExtensions.end();
}

bool is_photo_folder(const DataRoots::Entry& entry) {
  return entry.kind == Kind::kFolder && entry.name != "__MACOSX" && entry.name != "@eaDir";
}

// Runs `decode`, and gives the reason if the image is at fault.
template <typename Decode>
std::optional<SkippedFile> damage_in(const fs::path& path, Decode decode) {
  try {
    decode();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    return SkippedFile{path.string(), error.what()};
  }
  return std::nullopt;
}

class ImageFolder final : public Dataset {
 public:
  ImageFolder(DataRoots roots, const fs::path& top, const std::vector<std::string>& classes)
      : roots_(std::move(roots)) {
    info_ = {.input = {DType::kU8, {0, 0, 3}}, .classes = classes};
    std::vector<std::string> unlabelled;
    for (const DataRoots::Entry& entry : roots_.list(top)) {
      if (is_photo_folder(entry)) {
        add_class(top / entry.name, classes.empty());
      } else if (is_image(top, entry)) {
        unlabelled.push_back(entry.name);
      }
    }
    if (!unlabelled.empty()) {
      refuse("{} has {} images outside any class folder, such as {}; each must be in a folder named after its class",
             top.string(), unlabelled.size(), unlabelled.front());
    }
    if (info_.samples == 0 && !info_.skipped.empty()) {
      refuse("{} has 0 readable images of {}; for {}, {}", top.string(), info_.skipped.size(),
             info_.skipped.front().path, info_.skipped.front().reason);
    }
    if (info_.samples == 0) refuse("{} has 0 images; it needs a folder of photos for each class", top.string());
    if (classes.empty() && std::ranges::binary_search(info_.classes, "train")) {
      info_.warnings.push_back(
          fmt::format("{} has a class named \"train\"; if that is the training set, name {} instead", top.string(),
                      (top / "train").string()));
    }
    info_.outputs = std::ssize(info_.classes);
    folders_.shrink_to_fit();
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<Reader>(*this, transform);
  }

  int64_t bytes() const override {
    constexpr int64_t kPerFolder = sizeof(Folder) + 256;  // With its class's name and the heap's overhead.
    int64_t total = 0;
    for (const Folder& folder : folders_) {
      total += kPerFolder + folder.path.size() + folder.names.size() + folder.starts.size() * sizeof(uint32_t);
    }
    return total;
  }

  int64_t reader_bytes(const Transform& transform, int readers) const override {
    return readers * (Renderer::bytes(transform) + std::min(decode_bytes_, kReaderAllowance)) +
           (decode_bytes_ > kReaderAllowance ? decode_bytes_ : 0);
  }

 private:
  // The images of one folder, at a name and five bytes each.
  struct Folder {
    std::string path;
    int32_t label = 0;
    int64_t first_index = 0;
    // Each ends in a null.
    std::string names;
    std::vector<uint32_t> starts;
  };

  class Reader final : public SampleReader {
   public:
    Reader(const ImageFolder& set, const Transform& transform) : set_(set), renderer_(transform) {}

    std::optional<SkippedFile> read(int64_t index, Random& random, std::span<std::byte> input,
                                    std::span<std::byte> target) override {
      const Folder& folder = *std::prev(std::ranges::upper_bound(set_.folders_, index, {}, &Folder::first_index));
      const fs::path path = fs::path(folder.path) / &folder.names[folder.starts[index - folder.first_index]];
      store_label(folder.label, target);
      return damage_in(path, [&] {
        std::unique_lock turn(set_.large_image_, std::defer_lock);  // Outlives the picture and its buffers.
        const std::unique_ptr<Picture> picture = open_picture(set_.roots_.open(path));
        const int64_t needed = Renderer::bytes(picture->header());
        if (needed > set_.decode_bytes_) {
          fail(ErrorCode::kDataLoss, "it takes {} to decode, and the plan allows {}; save it smaller",
               format_bytes(needed), format_bytes(set_.decode_bytes_));
        }
        if (needed > kReaderAllowance) turn.lock();
        renderer_.render(*picture, random, view_as<uint8_t>(input));
      });
    }

   private:
    const ImageFolder& set_;
    Renderer renderer_;
  };

  bool is_image(const fs::path& folder, const DataRoots::Entry& entry) const {
    if (entry.kind == Kind::kFolder) return false;
    return named_as_image(entry.name) || (entry.kind == Kind::kFile && is_picture(roots_.open(folder / entry.name)));
  }

  void add_class(const fs::path& path, bool may_be_new) {
    const std::string name = path.filename().string();
    const auto place = std::ranges::lower_bound(info_.classes, name);
    const bool known = place != info_.classes.end() && *place == name;
    const int64_t before = info_.samples;
    add_folder(path, place - info_.classes.begin(), 0);
    if (known) return;
    if (info_.samples == before) {
      info_.warnings.push_back(fmt::format("{} has no readable images, so it is not a class", path.string()));
    } else if (may_be_new) {
      info_.classes.push_back(name);
    } else {
      refuse(R"({} holds the class "{}", which the training set lacks; its nearest is "{}")",
             path.parent_path().string(), name, nearest(name, info_.classes));
    }
  }

  void add_folder(const fs::path& path, int32_t label, int depth) {
    if (depth > kMaxDepth)
      refuse("{} is over {} folders deep; does a link lead in a circle?", path.string(), kMaxDepth);
    const std::vector<DataRoots::Entry> entries = roots_.list(path);
    Folder folder{.path = path.string(), .label = label, .first_index = info_.samples};
    for (const DataRoots::Entry& entry : entries) {
      if (!is_image(path, entry)) continue;
      if (std::optional<SkippedFile> damage = inspect(path, entry)) {
        info_.skipped.push_back(std::move(*damage));
        continue;
      }
      folder.starts.push_back(folder.names.size());
      folder.names.append(entry.name).push_back('\0');
      ++info_.samples;
    }
    folder.names.shrink_to_fit();
    folder.starts.shrink_to_fit();
    if (!folder.starts.empty()) folders_.push_back(std::move(folder));
    for (const DataRoots::Entry& entry : entries) {
      if (is_photo_folder(entry)) add_folder(path / entry.name, label, depth + 1);
    }
  }

  std::optional<SkippedFile> inspect(const fs::path& folder, const DataRoots::Entry& entry) {
    if (entry.bytes == 0) {
      return SkippedFile{(folder / entry.name).string(),
                         entry.kind == Kind::kBrokenLink ? "it is a broken link" : "it is empty"};
    }
    if (info_.samples >= kHeadersRead && entry.bytes < kLargeFileBytes) {
      decode_bytes_ = std::max(decode_bytes_, kUnreadAllowance);
      return std::nullopt;
    }
    const fs::path path = folder / entry.name;
    return damage_in(path, [&] {
      decode_bytes_ = std::max(decode_bytes_, Renderer::bytes(open_picture(roots_.open(path))->header()));
    });
  }

  DataRoots roots_;
  std::vector<Folder> folders_;
  // The most that any one image may take.
  int64_t decode_bytes_ = 0;
  mutable std::mutex large_image_;
};

}  // namespace

std::shared_ptr<const Dataset> open_image_folder(const DataRoots& roots, const fs::path& folder,
                                                 const std::vector<std::string>& classes) {
  return std::make_shared<ImageFolder>(roots, folder, classes);
}

}  // namespace traind

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/photo_set.h"
#include "engine/data/picture.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Kind = DataRoots::Kind;

constexpr int kMaxDepth = 32;

// The plan needs the costliest image, and opening a million files is slow. So the scan reads the headers of the first
// files and of the large ones, and allows the rest twice what any small file needed, or this if it is more.
constexpr int64_t kHeadersRead = 10'000;
constexpr int64_t kLargeFileBytes = 256 << 10;
constexpr int64_t kUnreadAllowance = 16 << 20;

constexpr auto kImageExtensions =
    std::to_array<std::string_view>({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
                                     ".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm"});
// Cameras save these beside their JPEGs. They start as TIFF files do, and would read as their thumbnails.
constexpr auto kRawExtensions =
    std::to_array<std::string_view>({".3fr", ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw"});

bool is_image(const DataRoots& roots, const fs::path& folder, const DataRoots::Entry& entry) {
  std::string extension = entry.name.substr(std::min(entry.name.rfind('.'), entry.name.size()));
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (std::ranges::count(kImageExtensions, extension) > 0) return true;
  return entry.kind == Kind::kFile && std::ranges::count(kRawExtensions, extension) == 0 &&
         is_picture(roots.open(folder / entry.name));
}

// What one folder holds, sorted by name. An image takes its name and six bytes.
class Listing {
 public:
  enum class Size : char { kBrokenLink, kEmpty, kSmall, kLarge };

  Listing(const DataRoots& roots, const fs::path& path, int depth) {
    if (depth > kMaxDepth) {
      refuse("{} is over {} folders deep; does a link lead in a circle?", path.string(), kMaxDepth);
    }
    roots.visit(path, [&](const DataRoots::Entry& entry) {
      if (entry.kind == Kind::kFolder) {
        if (entry.name != "__MACOSX" && entry.name != "@eaDir") folders_.push_back(entry.name);
      } else if (is_image(roots, path, entry)) {
        names_.push_back(static_cast<char>(size_of(entry)));
        starts_.push_back(names_.size());
        names_.append(entry.name).push_back('\0');
      }
    });
    names_.shrink_to_fit();
    starts_.shrink_to_fit();
    std::ranges::sort(folders_);
    std::ranges::sort(starts_, [&](uint32_t a, uint32_t b) { return std::strcmp(&names_[a], &names_[b]) < 0; });
  }

  int64_t images() const { return std::ssize(starts_); }
  const char* image(int64_t index) const { return &names_[starts_[index]]; }
  int64_t bytes() const { return names_.capacity() + starts_.capacity() * sizeof(uint32_t); }
  std::vector<std::string> take_folders() { return std::move(folders_); }

  // Calls keep(name, size) for each image in order, and drops those that it rejects.
  template <typename Keep>
  void filter(Keep keep) {
    std::erase_if(starts_, [&](uint32_t start) { return !keep(&names_[start], static_cast<Size>(names_[start - 1])); });
  }

 private:
  static Size size_of(const DataRoots::Entry& entry) {
    if (entry.bytes == 0) return entry.kind == Kind::kBrokenLink ? Size::kBrokenLink : Size::kEmpty;
    return entry.bytes < kLargeFileBytes ? Size::kSmall : Size::kLarge;
  }

  std::vector<std::string> folders_;
  // Each follows its Size and ends in a null.
  std::string names_;
  std::vector<uint32_t> starts_;
};

class ImageFolder final : public PhotoSet {
 public:
  ImageFolder(const DataRoots& roots, const fs::path& top, const std::vector<std::string>& classes)
      : PhotoSet(roots), top_(top) {
    info_.classes = classes;
    Listing listing(roots, top, 0);
    if (listing.images() > 0) {
      refuse("{} has {} images outside any class folder, such as {}; each must be in a folder named after its class",
             top.string(), listing.images(), listing.image(0));
    }
    for (const std::string& name : listing.take_folders()) add_class(top / name, classes.empty());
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

  std::string name(int64_t index) const override { return photo(index).path.lexically_relative(top_).string(); }

 private:
  struct Folder {
    std::string path;
    int32_t label;
    int64_t first_index;
    Listing listing;
  };

  Photo photo(int64_t index) const override {
    const Folder& folder = *std::prev(std::ranges::upper_bound(folders_, index, {}, &Folder::first_index));
    return {fs::path(folder.path) / folder.listing.image(index - folder.first_index), folder.label};
  }

  int64_t listing_bytes() const override {
    constexpr int64_t kPerFolder = sizeof(Folder) + 256;  // With its class's name and the heap's overhead.
    int64_t total = 0;
    for (const Folder& folder : folders_) total += kPerFolder + folder.path.size() + folder.listing.bytes();
    return total;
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
    Folder folder{path.string(), label, info_.samples, Listing(roots(), path, depth)};
    folder.listing.filter([&](const char* name, Listing::Size size) {
      std::optional<SkippedFile> damage = inspect(path, name, size);
      if (!damage) ++info_.samples;
      if (damage) info_.skipped.push_back(std::move(*damage));
      return !damage;
    });
    const std::vector<std::string> inner = folder.listing.take_folders();
    if (folder.listing.images() > 0) folders_.push_back(std::move(folder));
    for (const std::string& name : inner) add_folder(path / name, label, depth + 1);
  }

  std::optional<SkippedFile> inspect(const fs::path& folder, const char* name, Listing::Size size) {
    using enum Listing::Size;
    if (size == kSmall && info_.samples >= kHeadersRead) {
      allow(std::max(kUnreadAllowance, 2 * most_for_small_file_));
      return std::nullopt;
    }
    const fs::path path = folder / name;
    if (size == kBrokenLink) return SkippedFile{path.string(), "it is a broken link"};
    if (size == kEmpty) return SkippedFile{path.string(), "it is empty"};
    return damage_in(path, [&] {
      const int64_t bytes = plan_for(path);
      if (size == kSmall) most_for_small_file_ = std::max(most_for_small_file_, bytes);
    });
  }

  fs::path top_;
  std::vector<Folder> folders_;
  int64_t most_for_small_file_ = 0;
};

void add_photos(const DataRoots& roots, const fs::path& folder, int depth, std::vector<fs::path>& photos) {
  Listing listing(roots, folder, depth);
  for (int64_t index = 0; index < listing.images(); ++index) photos.push_back(folder / listing.image(index));
  for (const std::string& name : listing.take_folders()) add_photos(roots, folder / name, depth + 1, photos);
}

}  // namespace

std::shared_ptr<const Dataset> open_image_folder(const DataRoots& roots, const fs::path& folder,
                                                 const std::vector<std::string>& classes) {
  return std::make_shared<ImageFolder>(roots, folder, classes);
}

std::vector<fs::path> find_photos(const DataRoots& roots, const fs::path& folder) {
  std::vector<fs::path> photos;
  add_photos(roots, folder, 0, photos);
  return photos;
}

}  // namespace traind

// A folder of photos for each class. A training set's sorted folder names become its classes, and it is refused if they
// do not look like classes. Any other set is given those classes, and may lack some.

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/folder_layout.h"
#include "engine/data/format.h"
#include "engine/data/parallel.h"
#include "engine/data/photo_set.h"
#include "engine/data/row_converter.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Kind = Source::Kind;

constexpr int kMaxDepth = 32;

constexpr auto kImageExtensions =
    std::to_array<std::string_view>({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
                                     ".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm"});
// Cameras and other programs save these beside their photos. Most raw files start as TIFF files do, and would read as
// their thumbnails.
constexpr auto kForeignExtensions = std::to_array<std::string_view>(
    {".3fr", ".arw", ".cr2", ".cr3",  ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".sr2",
     ".srw", ".dcm", ".exr", ".fits", ".hdr", ".j2k", ".pcx", ".pnm", ".psd", ".svg", ".tga"});

bool has_extension(const std::string& name, std::span<const std::string_view> extensions) {
  std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::count(extensions, extension) > 0;
}

// The images under a folder, by folder and name. A folder's own come before those of the folders in it.
class Listing {
 public:
  struct Photo {
    uint32_t folder;
    uint32_t name;
    PhotoTraits traits;
    // It stays a sample whatever its header says.
    bool stays = false;
  };

  // Gives the shape of what it found.
  FolderTree add(const Source& source, const fs::path& top, const std::string& folder = "", int depth = 0) {
    const fs::path path = folder.empty() ? top : top / folder;
    if (depth > kMaxDepth) {
      refuse("{} is over {} folders deep; does a link lead in a circle?", path.string(), kMaxDepth);
    }
    FolderTree tree{path.filename().string()};
    std::vector<std::string> inner;
    source.visit(path, [&](const Source::Entry& entry) {
      if (entry.kind == Kind::kFolder) {
        if (entry.name != "__MACOSX" && entry.name != "@eaDir") inner.push_back(entry.name);
        return;
      }
      const bool is_named_so = has_extension(entry.name, kImageExtensions);
      if (!is_named_so && has_extension(entry.name, kForeignExtensions)) {
        tree.foreign_image = entry.name;
      } else if (is_named_so || (entry.kind == Kind::kFile && is_image(source.open(path / entry.name)))) {
        add_photo(folder, entry.name);
        ++tree.own_photos;
      }
    });
    std::sort(photos.end() - tree.own_photos, photos.end(), std::bind_front(&Listing::precedes, this));
    tree.all_photos = tree.own_photos;
    std::ranges::sort(inner);
    for (const std::string& name : inner) {
      const FolderTree& found = tree.inner.emplace_back(add(source, top, fs::path(folder) / name, depth + 1));
      tree.all_photos += found.all_photos;
      if (tree.foreign_image.empty()) tree.foreign_image = found.foreign_image;
    }
    return tree;
  }

  // Marks the photos that the job's checkpoint lists as staying, and adds those that were not found.
  void keep_earlier(const ScanRequest& request) {
    const int64_t found = std::ssize(photos);
    request.for_each_earlier_name([&](const std::string& path) {
      const size_t slash = path.rfind('/');
      const Key wanted{std::string_view(path).substr(0, slash), std::string_view(path).substr(slash + 1)};
      const auto place = std::partition_point(photos.begin(), photos.begin() + found,
                                              [&](const Photo& photo) { return key_of(photo) < wanted; });
      const bool is_there = place - photos.begin() < found && !(wanted < key_of(*place));
      (is_there ? *place : add_photo(std::string(wanted.folder), wanted.name)).stays = true;
    });
    if (std::ssize(photos) > found) std::ranges::sort(photos, std::bind_front(&Listing::precedes, this));
  }

  const char* name_of(const Photo& photo) const { return &names_[photo.name]; }
  // Within the top folder.
  std::string path_of(const Photo& photo) const {
    const std::string& folder = folders[photo.folder];
    return folder + (folder.empty() ? "" : "/") + name_of(photo);
  }

  // As they grew, the old copies were held too.
  int64_t bytes() const {
    constexpr int64_t kPerFolder = 512;  // With its tree, its class's name and the heap's overhead.
    int64_t total = 2 * (names_.size() + photos.size() * sizeof(Photo));
    // A deleted photo's folder comes twice, and that must not make its job outgrow its plan.
    for (const std::string_view folder : std::set<std::string_view>(folders.begin(), folders.end())) {
      total += kPerFolder + folder.size();
    }
    return total;
  }

  std::vector<Photo> photos;
  // Those that have photos. One may come twice.
  std::vector<std::string> folders;

 private:
  struct Key {
    std::string_view folder;
    std::string_view name;

    bool operator<(const Key& other) const {
      if (folder == other.folder) return name < other.name;
      const auto slash_first = [](unsigned char letter) { return letter == '/' ? 0 : letter; };
      return std::ranges::lexicographical_compare(folder, other.folder, {}, slash_first, slash_first);
    }
  };

  Key key_of(const Photo& photo) const { return {folders[photo.folder], &names_[photo.name]}; }
  bool precedes(const Photo& one, const Photo& other) const { return key_of(one) < key_of(other); }

  Photo& add_photo(const std::string& folder, std::string_view name) {
    if (names_.size() > INT32_MAX)
      refuse("the photos' names take over {}, which is the limit", format_bytes(INT32_MAX));
    if (folders.empty() || folders.back() != folder) folders.push_back(folder);
    photos.push_back({static_cast<uint32_t>(folders.size() - 1), static_cast<uint32_t>(names_.size())});
    names_.append(name).push_back('\0');
    return photos.back();
  }

  // Each ends in a null.
  std::string names_;
};

PhotoTraits traits_of(const Image::Header& header) {
  const bool is_turned = header.orientation > 4;
  return {.width = static_cast<uint16_t>(is_turned ? header.height : header.width),
          .height = static_cast<uint16_t>(is_turned ? header.width : header.height),
          .has_alpha = header.alpha != Image::Alpha::kNone,
          .has_16_bits = header.bits == 16};
}

class ScannedFolder final : public PhotoSet {
 public:
  explicit ScannedFolder(const ScanRequest& request) : source_(request.source.share()), top_(request.path) {
    const FolderTree tree = listing_.add(*source_, top_);
    if (tree.own_photos > 0) refuse_loose_photos(tree);
    if (request.classes.empty()) check_class_folders(top_, tree);
    if (request.for_each_earlier_name) listing_.keep_earlier(request);
    leave_out(read_headers(request), request);
    if (info_.samples == 0 && !info_.skipped.empty()) {
      refuse("{} has 0 readable images of {}; for {}, {}", top_.string(), info_.skipped.size(),
             info_.skipped.front().path, info_.skipped.front().reason);
    }
    if (info_.samples == 0) refuse("{} has 0 images; it needs a folder of photos for each class", top_.string());
    info_.classes = request.classes;
    assign_classes(tree, request.has_checkpoint);
    info_.outputs = std::ssize(info_.classes);
  }

  std::string name(int64_t index) const override { return listing_.path_of(listing_.photos[index]); }
  int32_t class_of(int64_t index) const override { return folder_classes_[listing_.photos[index].folder]; }
  PhotoTraits traits(int64_t index) const override { return listing_.photos[index].traits; }

  uint64_t copy_key(int64_t index, Effort effort) const override {
    if (effort == Effort::kSize) return fingerprints().get(index).stamp.bytes;
    const File file = open(index);
    return copy_key_of(file, 0, file.size(), effort);
  }
  uint64_t hash_chunk(int64_t chunk) const override { return hash_of(open(chunk)); }

  // A photo that is gone is skipped, but not if its whole set was moved or unmounted, even for a moment.
  File open(int64_t index) const override {
    try {
      return source_->open(path_of(index));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;
      const Source::Absence absence = source_->why_absent(path_of(index), top_);
      if (absence == Source::Absence::kOutOfReach) {
        fail(ErrorCode::kUnavailable, "{} is out of reach; resume the job once it is back", top_.string());
      }
      fail(ErrorCode::kDataLoss, "it is {}", absence == Source::Absence::kBrokenLink ? "a broken link" : "gone");
    }
  }

 private:
  using Damage = std::map<int64_t, SkippedFile>;

  fs::path path_of(int64_t index) const override { return top_ / name(index); }
  int64_t listing_bytes() const override { return listing_.bytes(); }

  [[noreturn]] void refuse_loose_photos(const FolderTree& tree) const {
    refuse("{} has {} images outside any class folder, such as {}; each must be in a folder named after its class{}",
           top_.string(), tree.own_photos, name(0),
           tree.all_photos > tree.own_photos
               ? ""
               : fmt::format(". If {:?} is a class, name {} instead", tree.name, top_.parent_path().string()));
  }

  // Any photo may be the costliest to decode, whatever the size of its file, and the plan must have room for it.
  Damage read_headers(const ScanRequest& request) {
    constexpr int64_t kPhotosPerTask = 64;
    const int64_t count = std::ssize(listing_.photos);
    Damage damage;
    std::mutex mutex;
    fingerprints().reset(count);
    for_each_index((count + kPhotosPerTask - 1) / kPhotosPerTask, request.threads, [&](int64_t task) {
      std::unique_ptr<Source::Folder> folder;
      for (int64_t index = task * kPhotosPerTask; index < std::min(count, (task + 1) * kPhotosPerTask); ++index) {
        const uint32_t own = listing_.photos[index].folder;
        if (!folder || own != listing_.photos[index - 1].folder)
          folder = source_->open_folder(top_ / listing_.folders[own]);
        std::optional<SkippedFile> skipped = damage_in({}, [&] { read_header(index, *folder, request.decoding); });
        if (!skipped) continue;
        const std::scoped_lock lock(mutex);
        damage.emplace(index, SkippedFile{path_of(index), std::move(skipped->reason)});
      }
    });
    return damage;
  }

  void read_header(int64_t index, const Source::Folder& folder, const Decoding& decoding) {
    std::optional<File> file = folder.open(listing_.name_of(listing_.photos[index]));
    if (!file) file = open(index);
    fingerprints().set(index, {stamp_of(*file)});
    const Image::Header header = open_image(std::move(*file))->header();
    RowConverter::check(header, decoding);
    plan_for(header);
    listing_.photos[index].traits = traits_of(header);
  }

  // Where a checkpoint does not list its samples, its scan read the headers of the first and the large photos only.
  static bool went_unread(int64_t position, const Stamp& stamp) {
    return position >= 10'000 && stamp.bytes > 0 && stamp.bytes < 256 << 10;
  }

  void leave_out(Damage damage, const ScanRequest& request) {
    const bool is_unlisted = request.has_checkpoint && !request.for_each_earlier_name;
    for (int64_t index = 0; index < std::ssize(listing_.photos); ++index) {
      const Listing::Photo photo = listing_.photos[index];
      Fingerprint fingerprint = fingerprints().get(index);
      if (const auto found = damage.find(index); found != damage.end()) {
        info_.skipped.push_back(std::move(found->second));
        if (!photo.stays && !(is_unlisted && went_unread(info_.samples, fingerprint.stamp))) continue;
        fingerprint = {};
      }
      fingerprints().set(info_.samples, fingerprint);
      listing_.photos[info_.samples++] = photo;
    }
    listing_.photos.resize(info_.samples);
    fingerprints().truncate(info_.samples);
  }

  void assign_classes(const FolderTree& tree, bool has_checkpoint) {
    const bool finds_classes = info_.classes.empty();
    std::multimap<std::string, int32_t> unused;
    for (int32_t label = 0; label < std::ssize(info_.classes); ++label) unused.emplace(info_.classes[label], label);
    const auto label_for = [&](const std::string& folder) -> int32_t {
      const std::string name = escaped_utf8(folder);
      if (finds_classes) {
        info_.classes.push_back(name);
        return std::ssize(info_.classes) - 1;
      }
      // A checkpoint may have left out the bytes that are not UTF-8.
      const std::string known = unused.contains(name) ? name : valid_utf8(folder);
      if (unused.contains(known)) return unused.extract(unused.lower_bound(known)).mapped();
      if (has_checkpoint) {
        fail(ErrorCode::kFailedPrecondition,
             "the data has changed since the checkpoint: {} has the new class {:?}; put it back, or submit a new job",
             top_.string(), name);
      }
      refuse(R"({} holds the class "{}", which the training set lacks; its nearest is "{}")", top_.string(), name,
             nearest(name, info_.classes));
    };

    std::map<std::string, int32_t> labels;
    folder_classes_.assign(listing_.folders.size(), -1);
    for (const Listing::Photo& photo : listing_.photos) {
      if (folder_classes_[photo.folder] >= 0) continue;
      const std::string folder = *fs::path(listing_.folders[photo.folder]).begin();
      if (!labels.contains(folder)) labels.emplace(folder, label_for(folder));
      folder_classes_[photo.folder] = labels.at(folder);
    }
    for (const FolderTree& folder : tree.inner) {
      if (labels.contains(folder.name) || unused.contains(escaped_utf8(folder.name))) continue;
      info_.warnings.push_back(
          fmt::format("{} has no readable images, so it is not a class", (top_ / folder.name).string()));
    }
  }

  std::shared_ptr<const Source> source_;
  fs::path top_;
  Listing listing_;
  // For each of the listing's folders.
  std::vector<int32_t> folder_classes_;
};

}  // namespace

const FormatDef& image_folder_format() {
  static const FormatDef format{
      .name = "image_folder",
      .layout = "a folder with a folder of photos for each class",
      .preparation = Preparation::kDecode,
      .targets = {fields::kLabel},
      .spatial_axes = 2,
      .validation_fraction = 0.1,
      .recognises = [](const Source& source, const fs::path& path) { return source.is_folder(path); },
      .scan = [](const ScanRequest& request) -> std::shared_ptr<const Dataset> {
        return std::make_shared<ScannedFolder>(request);
      },
  };
  return format;
}

}  // namespace traind

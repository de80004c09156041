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
#include "engine/data/folder_survey.h"
#include "engine/data/photo_files.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Kind = Source::Kind;

constexpr int kMaxDepth = 32;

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
      const bool is_named_so = has_photo_extension(entry.name);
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

class ScannedFolder final : public PhotoFiles {
 public:
  explicit ScannedFolder(const ScanRequest& request) : PhotoFiles(request.source, request.path) {
    const FolderTree tree = listing_.add(*source(), folder());
    if (tree.own_photos > 0) refuse_loose_photos(tree);
    if (request.classes.empty()) check_class_folders(folder(), tree);
    if (request.for_each_earlier_name) listing_.keep_earlier(request);
    scan_photos(request);
    if (info_.samples == 0) refuse("{} has 0 images; it needs a folder of photos for each class", folder().string());
    info_.classes = request.classes;
    assign_classes(tree, request.has_checkpoint);
    info_.outputs = std::ssize(info_.classes);
  }

  std::string name(int64_t index) const override { return listing_.path_of(listing_.photos[index]); }
  int32_t class_of(int64_t index) const override { return folder_classes_[listing_.photos[index].folder]; }
  PhotoTraits traits(int64_t index) const override { return listing_.photos[index].traits; }

 private:
  int64_t listing_bytes() const override { return listing_.bytes() + key_bytes(); }

  [[noreturn]] void refuse_loose_photos(const FolderTree& tree) const {
    refuse("{} has {} images outside any class folder, such as {}; each must be in a folder named after its class{}",
           folder().string(), tree.own_photos, name(0),
           tree.all_photos > tree.own_photos
               ? ""
               : fmt::format(". If {:?} is a class, name {} instead", tree.name, folder().parent_path().string()));
  }

  // Where a checkpoint does not list its samples, its scan read the headers of the first and the large photos only.
  static bool went_unread(int64_t position, const Stamp& stamp) {
    return position >= 10'000 && stamp.bytes > 0 && stamp.bytes < 256 << 10;
  }

  void scan_photos(const ScanRequest& request) {
    std::vector<Listing::Photo>& photos = listing_.photos;
    const bool is_unlisted = request.has_checkpoint && !request.for_each_earlier_name;
    const auto keep = [&](int64_t index, const Image::Header& header) {
      photos[index].traits = PhotoTraits::of(header);
    };
    const auto stays = [&](int64_t index) {
      return photos[index].stays || (is_unlisted && went_unread(info_.samples, fingerprints().get(index).stamp));
    };
    leave_out(read_headers(std::ssize(photos), request, keep), stays,
              [&](int64_t from, int64_t to) { photos[to] = photos[from]; });
    photos.resize(info_.samples);
  }

  void assign_classes(const FolderTree& tree, bool has_checkpoint) {
    const bool finds_classes = info_.classes.empty();
    std::multimap<std::string, int32_t> unused;
    for (int32_t label = 0; label < std::ssize(info_.classes); ++label) unused.emplace(info_.classes[label], label);
    const auto label_for = [&](const std::string& own) -> int32_t {
      const std::string name = escaped_utf8(own);
      if (finds_classes) {
        info_.classes.push_back(name);
        return std::ssize(info_.classes) - 1;
      }
      // A checkpoint may have left out the bytes that are not UTF-8.
      const std::string known = unused.contains(name) ? name : valid_utf8(own);
      if (unused.contains(known)) return unused.extract(unused.lower_bound(known)).mapped();
      if (has_checkpoint) {
        fail(ErrorCode::kFailedPrecondition,
             "the data has changed since the checkpoint: {} has the new class {:?}; put it back, or submit a new job",
             folder().string(), name);
      }
      refuse(R"({} holds the class "{}", which the training set lacks; its nearest is "{}")", folder().string(), name,
             nearest(name, info_.classes));
    };

    std::map<std::string, int32_t> labels;
    folder_classes_.assign(listing_.folders.size(), -1);
    for (const Listing::Photo& photo : listing_.photos) {
      if (folder_classes_[photo.folder] >= 0) continue;
      const std::string top = *fs::path(listing_.folders[photo.folder]).begin();
      if (!labels.contains(top)) labels.emplace(top, label_for(top));
      folder_classes_[photo.folder] = labels.at(top);
    }
    for (const FolderTree& inner : tree.inner) {
      if (labels.contains(inner.name) || unused.contains(escaped_utf8(inner.name))) continue;
      info_.warnings.push_back(
          fmt::format("{} has no readable images, so it is not a class", (folder() / inner.name).string()));
    }
  }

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
      .feeds_by_name = true,
      .recognises = [](const Source& source, const fs::path& path) { return source.is_folder(path); },
      .survey = survey_class_folders,
      .scan = [](const ScanRequest& request) -> std::shared_ptr<const Dataset> {
        return std::make_shared<ScannedFolder>(request);
      },
  };
  return format;
}

}  // namespace traind

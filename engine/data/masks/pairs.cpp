#include "engine/data/masks/pairs.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/cells.h"
#include "engine/data/photo_set.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// In lower case, without separators.
constexpr std::string_view kImageFolders = "images image imgs img imagestr jpegimages";
constexpr std::string_view kMaskFolders =
    "masks mask labels label labelstr annotations annotation ann segmentations segmentation segmentationclass segs seg "
    "gt groundtruth groundtruths";
constexpr std::string_view kSplits = "train training val valid validation test testing";
// What a file's name may have before or after the name of its case.
constexpr std::string_view kImageWords = "image img raw sat input training";
constexpr std::string_view kMaskWords =
    "mask masks seg segmentation label labels gt groundtruth annotation ann anno manual1 l";
constexpr std::string_view kSeparators = "_-. ";
constexpr int kMostFolderDepth = 3;

std::string squeezed(std::string_view name) {
  std::string text = folded(name);
  std::erase_if(text, [](char letter) { return kSeparators.find(letter) != std::string_view::npos; });
  return text;
}

std::string_view stem_of(std::string_view file) {
  return has_photo_extension(file) ? file.substr(0, file.rfind('.')) : file;
}

// nnU-Net's NAME_0000, as NAME and 0.
std::optional<std::pair<std::string_view, int64_t>> as_channel(std::string_view stem) {
  constexpr size_t kDigits = 4;
  if (stem.size() <= kDigits + 1 || stem[stem.size() - kDigits - 1] != '_') return std::nullopt;
  const std::optional<int64_t> channel = parse_count(stem.substr(stem.size() - kDigits));
  if (!channel) return std::nullopt;
  return std::pair(stem.substr(0, stem.size() - kDigits - 1), *channel);
}

// The folded stem without one of `words` at its end, or at the start of the file's own name. Empty if it has none.
std::string without_word(const std::string& stem, std::string_view words) {
  const size_t start = stem.rfind('/') + 1;
  const size_t last = stem.find_last_of(kSeparators);
  if (last == std::string::npos || last < start) return "";
  if (is_among(stem.substr(last + 1), words)) return stem.substr(0, last);
  const size_t first = stem.find_first_of(kSeparators, start);
  return is_among(stem.substr(start, first - start), words) ? stem.substr(0, start) + stem.substr(first + 1) : "";
}

// Adds the paths below `root` of the image files in `inner` and its folders.
void find_files(const Source& source, const fs::path& root, const std::string& inner, std::vector<std::string>& files,
                size_t most = SIZE_MAX) {
  for (const Source::Entry& entry : source.list(inner.empty() ? root : root / inner)) {
    if (files.size() >= most) return;
    const std::string path = inner.empty() ? entry.name : inner + '/' + entry.name;
    if (entry.kind != Source::Kind::kFolder) {
      if (has_photo_extension(entry.name)) files.push_back(path);
    } else if (std::ranges::count(path, '/') < kMostFolderDepth && entry.name != "__MACOSX") {
      find_files(source, root, path, files, most);
    }
  }
}

bool has_images(const Source& source, const fs::path& folder) {
  std::vector<std::string> files;
  find_files(source, folder, "", files, 1);
  return !files.empty();
}

// Those of these names that hold images. If none does, those that are empty.
std::vector<fs::path> folders_among(const Source& source, const fs::path& parent, std::string_view names) {
  std::vector<fs::path> folders;
  source.visit(parent, [&](const Source::Entry& entry) {
    if (entry.kind == Source::Kind::kFolder && is_among(squeezed(entry.name), names))
      folders.push_back(parent / entry.name);
  });
  std::ranges::sort(folders);
  std::vector<fs::path> filled;
  std::ranges::copy_if(folders, std::back_inserter(filled),
                       [&](const fs::path& one) { return has_images(source, one); });
  if (!filled.empty()) return filled;
  std::erase_if(folders, [&](const fs::path& one) { return !source.list(one).empty(); });
  return folders;
}

fs::path only_folder(const Source& source, const fs::path& parent, std::string_view names, std::string_view usual) {
  const std::vector<fs::path> folders = folders_among(source, parent, names);
  if (folders.empty()) refuse("{} has no folder {}/ of PNG, TIFF, BMP or JPEG files", parent.string(), usual);
  if (folders.size() > 1) {
    refuse("{} and {} could both hold the {}; rename one", folders[0].string(), folders[1].string(), usual);
  }
  return folders.front();
}

void refuse_splits(const fs::path& images, const fs::path& masks, std::span<const std::string> files) {
  for (const std::string& file : files) {
    const std::string top = file.substr(0, file.find('/'));
    if (top == file || !is_among(folded(top), kSplits)) continue;
    refuse(
        "{0} has a folder for each split; make {1}/{2} and {1}/{3} of them, or links, and name {1} in data.train or "
        "data.validation",
        images.string(), top, images.filename().string(), masks.filename().string());
  }
}

class Masks {
 public:
  Masks(fs::path folder, std::vector<std::string> files, std::span<const std::string> images)
      : folder_(std::move(folder)), files_(std::move(files)), owners_(files_.size()) {
    for (const std::string& image : images) image_stems_.emplace(stem_of(image));
    for (size_t index = 0; index < files_.size(); ++index) {
      const std::string stem = folded(stem_of(stem_of(files_[index])));  // It may be a.jpg.png.
      by_name_.emplace(stem, index);
      if (std::string bare = without_word(stem, kMaskWords); !bare.empty()) by_name_.emplace(std::move(bare), index);
    }
  }

  // The mask for a case of this name, whose image is `image`.
  std::optional<size_t> find(std::string_view name, const fs::path& image) const {
    std::vector<size_t> found = named(folded(name), name);
    if (found.empty()) found = named(without_word(folded(name), kImageWords), name);
    if (found.size() > 1) {
      refuse("{} and {} could both be the mask of {}; remove one", path(found[0]).string(), path(found[1]).string(),
             image.string());
    }
    return found.empty() ? std::nullopt : std::optional(found.front());
  }

  fs::path take(size_t index, const fs::path& image) {
    if (!owners_[index].empty()) {
      refuse("{} could be the mask of both {} and {}; remove or rename one", path(index).string(), owners_[index],
             image.string());
    }
    owners_[index] = image.string();
    return path(index);
  }

  size_t size() const { return files_.size(); }

  void warn_of_rest(std::vector<std::string>& warnings) const {
    const auto first = std::ranges::find(owners_, "");
    if (first == owners_.end()) return;
    warnings.push_back(fmt::format("left out {} masks that have no image, such as {}", std::ranges::count(owners_, ""),
                                   path(first - owners_.begin()).string()));
  }

 private:
  fs::path path(size_t index) const { return folder_ / files_[index]; }

  // A mask that has the very name of another image is that one's.
  std::vector<size_t> named(const std::string& key, std::string_view name) const {
    std::vector<size_t> found;
    for (auto [entry, end] = by_name_.equal_range(key); entry != end; ++entry) {
      const std::string_view stem = stem_of(files_[entry->second]);
      if (stem == name || !image_stems_.contains(stem)) found.push_back(entry->second);
    }
    return found;
  }

  const fs::path folder_;
  const std::vector<std::string> files_;
  // Each one's image, once it is taken.
  std::vector<std::string> owners_;
  std::multimap<std::string, size_t> by_name_;
  std::set<std::string, std::less<>> image_stems_;
};

// A case's files, by channel. One with a single file has it at -1.
using Channels = std::map<int64_t, fs::path>;

std::map<std::string, Channels> group_channels(const fs::path& folder, std::span<const std::string> files,
                                               const Masks& masks, const std::set<std::string>& earlier) {
  std::map<std::string, Channels> cases;
  for (const std::string& file : files) {
    const fs::path path = folder / file;
    std::pair<std::string_view, int64_t> part(stem_of(file), -1);
    const auto is_case = [&](std::string_view name) {
      return earlier.contains(std::string(name)) || masks.find(name, path);
    };
    if (const auto channel = as_channel(part.first); channel && !is_case(part.first) && is_case(channel->first))
      part = *channel;
    Channels& channels = cases[std::string(part.first)];
    if (channels.contains(part.second) || channels.contains(-1) || (part.second < 0 && !channels.empty())) {
      refuse("{} and {} are both there, and would have one mask; remove one", channels.begin()->second.string(),
             path.string());
    }
    channels.emplace(part.second, path);
  }
  return cases;
}

}  // namespace

bool holds_pairs(const Source& source, const fs::path& path) {
  if (!source.is_folder(path)) return false;
  const std::vector<fs::path> images = folders_among(source, path, kImageFolders);
  if (images.empty() || !has_images(source, images.front())) return false;
  if (!folders_among(source, path, kMaskFolders).empty()) return true;
  const std::vector<Source::Entry> entries = source.list(path);
  return images.front().filename() == "imagesTr" && std::ranges::count(entries, "labelsTr", &Source::Entry::name) == 0;
}

CaseListing list_pairs(const Source& source, const fs::path& folder, const std::set<std::string>& earlier) {
  const fs::path image_folder = only_folder(source, folder, kImageFolders, "images");
  const bool is_nnunet = image_folder.filename() == "imagesTr";
  const fs::path mask_folder = only_folder(source, folder, kMaskFolders, is_nnunet ? "labelsTr" : "masks");
  std::vector<std::string> images;
  std::vector<std::string> mask_files;
  find_files(source, image_folder, "", images);
  find_files(source, mask_folder, "", mask_files);
  refuse_splits(image_folder, mask_folder, images);
  Masks masks(mask_folder, std::move(mask_files), images);

  const std::map<std::string, Channels> cases = group_channels(image_folder, images, masks, earlier);
  int64_t most_channels = 0;
  for (const auto& [name, channels] : cases) most_channels = std::max(most_channels, channels.rbegin()->first + 1);
  CaseListing listing;
  for (const auto& [name, channels] : cases) {
    const fs::path& first = channels.begin()->second;
    const std::optional<size_t> mask = masks.find(name, first);
    int64_t missing = 0;
    while (channels.contains(missing)) ++missing;
    const bool lacks_channel = !channels.contains(-1) && missing < most_channels;
    if ((!mask || lacks_channel) && earlier.contains(name)) continue;
    if (!mask) {
      const auto channel = is_nnunet ? as_channel(name) : std::nullopt;
      refuse("{} has no mask: {}.png is missing; found {} images and {} masks", first.string(),
             (mask_folder / (channel ? channel->first : name)).string(), images.size(), masks.size());
    }
    if (lacks_channel) refuse("{} is a channel of {}, whose channel {:04} is missing", first.string(), name, missing);
    CaseFiles& files = listing.cases.emplace_back(CaseFiles{.name = name, .labels = masks.take(*mask, first)});
    for (const auto& [channel, path] : channels) files.images.push_back(path);
  }
  if (listing.cases.empty()) refuse("found 0 images with a mask in {}", image_folder.string());
  if (earlier.empty()) masks.warn_of_rest(listing.warnings);
  if (is_nnunet && std::ranges::count(source.list(folder), "dataset.json", &Source::Entry::name) > 0) {
    listing.description = read_dataset_json(source.open(folder / "dataset.json"));
  }
  return listing;
}

std::array<std::string_view, 2> case_names_of_image(std::string_view file) {
  const std::string_view stem = stem_of(file);
  const auto channel = as_channel(stem);
  return {stem, channel ? channel->first : stem};
}

}  // namespace traind

#include "engine/data/volumes/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

#include "base/channel_files.h"
#include "base/error.h"
#include "engine/data/volumes/slicer_segments.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// The first that fits is a file's ending.
constexpr auto kEndings = [] {
  std::array<std::string_view, kScanEndings.size() + 1> endings{kSegmentationEnding};
  std::ranges::copy(kScanEndings, endings.begin() + 1);
  return endings;
}();
constexpr std::array<std::string_view, 1> kImageArrayEndings{"_x.npy"};
constexpr std::array<std::string_view, 1> kLabelArrayEndings{"_y.npy"};

using Files = std::map<std::string, fs::path>;

std::optional<std::string_view> stem_of(std::string_view file, std::span<const std::string_view> endings) {
  for (const std::string_view ending : endings) {
    if (file.size() < ending.size()) continue;
    const size_t length = file.size() - ending.size();
    const auto lower = [](unsigned char letter) { return std::tolower(letter); };
    if (std::ranges::equal(file.substr(length), ending, {}, lower)) return file.substr(0, length);
  }
  return std::nullopt;
}

bool has_ending(std::string_view file, std::string_view ending) { return stem_of(file, {&ending, 1}).has_value(); }

// Of two files of one name, the one with the lower rank is taken. Converting a set often leaves the old files there.
int rank_of(std::string_view file, const DatasetJson& description) {
  if (has_ending(file, ".nhdr") || has_ending(file, ".mhd")) return 3;
  if (!description.file_ending.empty() && has_ending(file, description.file_ending)) return 0;
  return has_ending(file, ".nii") || has_ending(file, ".nii.gz") ? 1 : 2;
}

// The folder's files that have one of the endings, by the rest of their names.
Files files_in(const Source& source, const fs::path& folder, std::span<const std::string_view> endings,
               CaseListing& listing) {
  Files files;
  std::vector<fs::path> passed_over;
  for (const Source::Entry& entry : source.list(folder)) {
    const auto stem = stem_of(entry.name, endings);
    if (!stem || entry.kind == Source::Kind::kFolder) continue;
    fs::path path = folder / entry.name;
    const auto [other, added] = files.emplace(*stem, path);
    if (added) continue;
    const int rank = rank_of(entry.name, listing.description);
    const int other_rank = rank_of(other->second.native(), listing.description);
    if (rank == other_rank) refuse("{} and {} are both there; remove one", other->second.string(), entry.name);
    if (rank < other_rank) std::swap(path, other->second);
    passed_over.push_back(std::move(path));
  }
  if (!passed_over.empty()) {
    listing.warnings.push_back(fmt::format("left out {} files that are there in another format too, such as {}",
                                           passed_over.size(), passed_over.front().string()));
  }
  return files;
}

bool holds_scans(const Source& source, const fs::path& folder) {
  bool is_found = false;
  source.visit(folder, [&](const Source::Entry& entry) {
    is_found = is_found || (entry.kind != Source::Kind::kFolder && stem_of(entry.name, kEndings));
  });
  return is_found;
}

using Images = std::map<std::string, std::vector<fs::path>>;
using Names = std::set<std::string>;

// By case. A file with labels of its own name is a case, whatever that name is.
Images group_channels(const Files& files, const Files& labels, const Names& earlier) {
  Images images;
  int64_t most_channels = 0;
  for (const auto& [name, path] : files) {
    const std::optional<ChannelFile> part = as_channel_file(path.filename().string());
    if (!part || labels.contains(name) || earlier.contains(name)) {
      images[name].push_back(path);
      continue;
    }
    const std::string whole(case_name_of(part->whole));
    if (!labels.contains(whole) && !earlier.contains(whole)) {
      refuse("{} has no labels: neither {} nor, if it is a channel, {} is in labelsTr; found {} images, and {} labels",
             path.string(), path.filename().string(), part->whole, files.size(), labels.size());
    }
    if (files.contains(whole)) refuse("{} and {} are both there; remove one", files.at(whole).string(), name);
    std::vector<fs::path>& channels = images[whole];
    if (part->channel != std::ssize(channels) && !earlier.contains(whole)) {
      refuse("{} is a channel of {}, whose channel {:04} is missing", path.string(), whole, channels.size());
    }
    channels.push_back(path);
    most_channels = std::max<int64_t>(most_channels, part->channel + 1);
  }
  std::erase_if(images, [&](const auto& image) {
    const auto& [name, channels] = image;
    const bool lacks_channel = !files.contains(name) && std::ssize(channels) < most_channels;
    return earlier.contains(name) && (lacks_channel || !labels.contains(name));
  });
  return images;
}

// `expected` gives where a case's labels should be, for the message.
template <typename Expected>
void pair_up(const Files& files, Files labels, const Expected& expected, const Names& earlier, CaseListing& listing) {
  Images images = group_channels(files, labels, earlier);
  for (auto& [name, channels] : images) {
    const auto found = labels.extract(name);
    if (!found) {
      refuse("{} has no labels: {} is missing; found {} images, and labels for {}", channels[0].string(),
             expected(name, channels[0]).string(), images.size(), listing.cases.size() + labels.size());
    }
    listing.cases.push_back({name, std::move(channels), found.mapped()});
  }
  std::erase_if(labels, [&](const auto& file) { return earlier.contains(file.first); });
  if (labels.empty()) return;
  listing.warnings.push_back(fmt::format("left out {} label files that have no image, such as {}", labels.size(),
                                         labels.begin()->second.string()));
}

// KiTS19's test cases have no labels, and are numbered after the rest. A gap before them is a mistake.
void list_kits(const Source& source, const std::vector<fs::path>& folders, const Names& earlier, CaseListing& listing) {
  std::vector<fs::path> unlabelled;
  for (const fs::path& folder : folders) {
    const Files files = files_in(source, folder, kEndings, listing);
    const bool is_whole = files.contains("segmentation") && files.contains("imaging");
    if (!is_whole && earlier.contains(folder.filename().string())) continue;
    if (!files.contains("segmentation")) {
      unlabelled.push_back(folder);
    } else if (!files.contains("imaging")) {
      refuse("{} has labels but no imaging.nii.gz; KiTS19's images are a separate download (found {} case folders)",
             folder.string(), folders.size());
    } else if (unlabelled.empty()) {
      listing.cases.push_back({folder.filename().string(), {files.at("imaging")}, files.at("segmentation")});
    } else {
      refuse("{} has no labels: segmentation.nii.gz is missing, though later cases have it (found {} case folders)",
             unlabelled.front().string(), folders.size());
    }
  }
  if (unlabelled.empty()) return;
  if (listing.cases.empty()) {
    refuse("{} has no labels: segmentation.nii.gz is missing from all {} case folders", unlabelled.front().string(),
           folders.size());
  }
  listing.warnings.push_back(fmt::format("left out {} of {} cases, from {} on, as they have no segmentation.nii.gz",
                                         unlabelled.size(), folders.size(), unlabelled.front().filename().string()));
}

}  // namespace

bool holds_cases(const Source& source, const fs::path& path) {
  if (!source.is_folder(path)) return false;
  bool is_found = false;
  std::optional<std::string> first_case;
  source.visit(path, [&](const Source::Entry& entry) {
    const bool is_folder = entry.kind == Source::Kind::kFolder;
    is_found = is_found || (is_folder ? entry.name == "imagesTr" : stem_of(entry.name, kImageArrayEndings).has_value());
    if (is_folder && entry.name.starts_with("case_"))
      first_case = std::min(first_case.value_or(entry.name), entry.name);
  });
  // A class of photos may be called "case_1" too.
  return is_found || (first_case && holds_scans(source, path / *first_case));
}

CaseListing list_cases(const Source& source, const fs::path& folder, const Names& earlier) {
  const std::vector<Source::Entry> entries = source.list(folder);
  const auto has = [&](std::string_view name) { return std::ranges::count(entries, name, &Source::Entry::name) > 0; };
  std::vector<fs::path> case_folders;
  for (const Source::Entry& entry : entries) {
    if (entry.kind == Source::Kind::kFolder && entry.name.starts_with("case_")) {
      case_folders.push_back(folder / entry.name);
    }
  }

  CaseListing listing;
  if (has("dataset.json")) listing.description = read_dataset_json(source.open(folder / "dataset.json"));
  if (has("imagesTr")) {
    const fs::path labels = folder / "labelsTr";
    pair_up(
        files_in(source, folder / "imagesTr", kEndings, listing),
        has("labelsTr") ? files_in(source, labels, kEndings, listing) : Files(),
        [&](const std::string& /*name*/, const fs::path& image) { return labels / image.filename(); }, earlier,
        listing);
  } else if (!case_folders.empty()) {
    list_kits(source, case_folders, earlier, listing);
    if (listing.description.channel_names.empty()) listing.description.channel_names = {"CT"};
  } else {
    listing.is_preprocessed = false;
    pair_up(
        files_in(source, folder, kImageArrayEndings, listing), files_in(source, folder, kLabelArrayEndings, listing),
        [&](const std::string& name, const fs::path& /*image*/) { return folder / (name + "_y.npy"); }, earlier,
        listing);
  }
  if (listing.cases.empty()) {
    refuse(
        "found 0 cases in {}; it must hold imagesTr/ and labelsTr/ with NIfTI, NRRD or MetaImage files, case_*/ "
        "folders with imaging.nii.gz and segmentation.nii.gz, or case_*_x.npy and case_*_y.npy",
        folder.string());
  }
  name_classes_by_segments(source, listing);
  return listing;
}

std::string_view case_name_of(std::string_view file) {
  return stem_of(file, kEndings).value_or(stem_of(file, kImageArrayEndings).value_or(file));
}

}  // namespace traind

#include "client/trainctl/data_survey.h"

#include <nifti2_io.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "client/trainctl/inputs.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// The first in order of those whose name, in lower case, passes the test.
template <typename Test>
std::optional<fs::path> first_in(const fs::path& folder, const Test& passes) {
  std::optional<fs::path> first;
  std::error_code absent;
  for (const fs::path& path : fs::directory_iterator(folder, absent)) {
    const std::string name = lower_name(path);
    if (!name.starts_with('.') && (!first || path < *first) && passes(name, path)) first = path;
  }
  return first;
}

bool is_photo(const std::string& name) {
  const auto ends_in = [&](const char* extension) { return name.ends_with(extension); };
  return !is_passed_over(name) &&
         std::ranges::any_of(std::array{".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}, ends_in);
}

bool is_nifti(const std::string& name, const fs::path& /*path*/) {
  return name.ends_with(".nii") || name.ends_with(".nii.gz");
}

std::vector<int64_t> npy_shape(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string start(4096, '\0');
  file.read(start.data(), std::ssize(start));
  std::istringstream header(start.substr(std::min(start.find("'shape'"), start.size())));
  header.ignore(std::ssize(start), '(');
  std::vector<int64_t> shape;
  for (int64_t extent = 0; header >> extent; header.ignore()) shape.push_back(extent);
  return shape;
}

std::vector<int64_t> last_three(const std::vector<int64_t>& shape, size_t least_rank) {
  return shape.size() < least_rank ? std::vector<int64_t>() : std::vector(shape.end() - 3, shape.end());
}

std::vector<int64_t> nifti_extents(const fs::path& path) {
  nifti_set_debug_level(0);
  const std::unique_ptr<nifti_image, decltype(&nifti_image_free)> image(nifti_image_read(path.c_str(), 0),
                                                                        nifti_image_free);
  return image ? std::vector{image->nx, image->ny, image->nz} : std::vector<int64_t>();
}

std::optional<DataSurvey> as_volumes(const fs::path& folder) {
  if (const auto array =
          first_in(folder, [](const std::string& name, const auto&) { return name.ends_with("_x.npy"); })) {
    return DataSurvey{.format = "volumes", .train = folder, .extents = last_three(npy_shape(*array), 3)};
  }
  const auto kits_case =
      first_in(folder, [](const std::string& name, const auto&) { return name.starts_with("case_"); });
  const auto volume = first_in(kits_case.value_or(folder / "imagesTr"), is_nifti);
  if (!volume) return std::nullopt;
  return DataSurvey{.format = "volumes", .train = folder, .extents = nifti_extents(*volume)};
}

std::optional<DataSurvey> as_idx(const fs::path& folder) {
  const auto images = [&](std::initializer_list<const char*> words) {
    return first_in(folder, [&](const std::string& name, const auto&) {
      const auto holds = [&](const char* word) { return name.find(word) != std::string::npos; };
      return holds("images") && holds("idx3") && std::ranges::any_of(words, holds);
    });
  };
  if (const auto train = images({"train"})) return DataSurvey{"idx", *train, images({"val"}).value_or("")};
  const auto any = images({""});
  return any ? std::optional(DataSurvey{"idx", *any}) : std::nullopt;
}

bool is_class_folder(const std::string& name, const fs::path& path) {
  std::error_code unreadable;
  return !is_passed_over(name) && std::ranges::any_of(fs::recursive_directory_iterator(path, unreadable),
                                                      [](const fs::path& file) { return is_photo(lower_name(file)); });
}

std::optional<DataSurvey> as_set(const fs::path& folder) {
  if (fs::exists(folder / "x.npy")) {
    return DataSurvey{.format = "npy", .train = folder, .extents = last_three(npy_shape(folder / "x.npy"), 5)};
  }
  if (auto volumes = as_volumes(folder)) return volumes;
  if (auto idx = as_idx(folder)) return idx;
  return first_in(folder, is_class_folder) ? std::optional(DataSurvey{"image_folder", folder}) : std::nullopt;
}

// The extension of each photo directly in a folder, by its stem.
using Stems = std::map<std::string, std::string>;

Stems stems_in(const fs::path& folder) {
  Stems stems;
  std::error_code unreadable;
  for (const fs::path& file : fs::directory_iterator(folder, unreadable)) {
    const fs::path name = lower_name(file);
    if (!is_passed_over(name) && is_photo(name)) stems.emplace(name.stem(), name.extension());
  }
  return stems;
}

[[noreturn]] void refuse_pairs(const fs::path& one, const fs::path& other) {
  refuse(
      "{} and {} look like photos and their masks, and init knows only a folder of photos for each class; if they are "
      "classes, write the job file by hand",
      one.string(), other.string());
}

bool is_named_for_masks(const fs::path& folder) {
  const std::string name = lower_name(folder);
  const auto holds = [&](const char* word) { return name.find(word) != std::string::npos; };
  return std::ranges::any_of(std::array{"mask", "label", "annot", "truth", "segm", "_gt"}, holds) || name == "gt" ||
         name == "seg";
}

// A folder such as "train_masks", whose files are named after those of a folder beside it.
void refuse_named_masks(const std::vector<fs::path>& folders) {
  const auto masks = std::ranges::find_if(folders, is_named_for_masks);
  if (masks == folders.end()) return;
  const Stems mask_stems = stems_in(*masks);
  for (const fs::path& folder : folders) {
    if (mask_stems.empty() || is_named_for_masks(folder)) continue;
    const Stems stems = stems_in(folder);
    const auto has_mask = [&](const auto& photo) {
      const auto mask = mask_stems.lower_bound(photo.first);
      return mask != mask_stems.end() && mask->first.starts_with(photo.first);
    };
    if (stems.size() == mask_stems.size() && std::ranges::all_of(stems, has_mask)) refuse_pairs(folder, *masks);
  }
}

// The scan knows folders of masks by their names. These are the pairs that only their files' names give away, which is
// too weak a sign to refuse a job for, and too strong a one to guess against.
DataSurvey understood(DataSurvey set) {
  if (set.format != "image_folder") return set;
  std::vector<fs::path> folders;
  for (const fs::path& folder : fs::directory_iterator(set.train)) {
    if (!is_class_folder(lower_name(folder), folder)) continue;
    folders.push_back(folder);
    const Stems stems = stems_in(folder);
    for (const auto& [stem, extension] : stems) {
      for (const char* suffix : {"_mask", "-mask", "_seg", "_segmentation", "_label", "_gt"}) {
        const auto mask = stems.find(stem + suffix);
        if (mask != stems.end()) refuse_pairs(folder / (stem + extension), mask->first + mask->second);
      }
    }
  }
  std::ranges::sort(folders);
  refuse_named_masks(folders);
  if (folders.size() != 2) return set;
  const auto are_pair = [](const auto& one, const auto& other) {
    return one.first == other.first && one.second != other.second;
  };
  const Stems first = stems_in(folders[0]);
  if (!first.empty() && std::ranges::equal(first, stems_in(folders[1]), are_pair)) refuse_pairs(folders[0], folders[1]);
  return set;
}

// The first folder of one of these names that is a set by itself. So a class that is called "train" is none.
std::optional<DataSurvey> set_in(const fs::path& folder, std::initializer_list<const char*> names) {
  for (const char* wanted : names) {
    const auto found = first_in(folder, [&](const std::string& name, const auto&) { return name == wanted; });
    if (auto set = found ? as_set(*found) : std::nullopt) return set;
  }
  return std::nullopt;
}

// Photos in "bus" beside "train/diesel" and "train/steam" may be two classes, or a set with something beside it.
void refuse_if_class(const fs::path& root, const DataSurvey& train) {
  if (train.format != "image_folder") return;
  const auto is_other_split = [](const std::string& name, const fs::path& /*path*/) {
    return name.starts_with("val") || name.starts_with("test");
  };
  const auto has_photos = [&](const std::string& name, const fs::path& path) {
    return path != train.train && !is_passed_over(name) && !stems_in(path).empty();
  };
  const std::optional<fs::path> other = first_in(root, has_photos);
  if (!other || first_in(root, is_other_split)) return;
  refuse(
      "{} may be the training set, or a class beside {}; for the first, give init that folder, and for the second, "
      "write the job file by hand",
      train.train.string(), other->string());
}

}  // namespace

DataSurvey survey_data(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    refuse("{}: {}", folder.string(), fs::exists(folder) ? "it is not a folder" : "there is no such folder");
  }
  const fs::path root = fs::canonical(folder);
  if (std::optional<DataSurvey> split = set_in(root, {"train", "training"})) {
    refuse_if_class(root, *split);
    // A test set must not choose the checkpoint that it is to score, so a share of `train` is held out instead.
    const auto second = set_in(root, {"val", "valid", "validation"});
    if (second && second->format == split->format) split->validation = second->train;
    return understood(*split);
  }
  if (const std::optional<DataSurvey> whole = as_set(root)) return understood(*whole);
  refuse(
      "found no data in {}. It should hold a folder of photos for each class; x.npy and y.npy; idx files as MNIST "
      "names them; volumes as the Decathlon, KiTS19 or MLPerf lay them out; or a folder `train` that holds one of "
      "these",
      folder.string());
}

}  // namespace traind::trainctl

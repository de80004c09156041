#include "client/trainctl/inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "base/channel_files.h"
#include "base/error.h"
#include "base/mask_names.h"
#include "base/text.h"
#include "base/utf8.h"
#include "client/trainctl/terminal.h"
#include "proto/uploads.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// A classifier's photos may well have such names.
bool shows_masks(const fs::path& path, const std::string& name) {
  return name.ends_with(kOverlayEnding) ||
         ((name == "masks" || name == "labels") && fs::is_directory(path.parent_path() / "images"));
}

bool feeds_input(const fs::path& file, std::span<const std::string> input_names) {
  return file.extension() == ".npy" && std::ranges::count(input_names, file.stem().string()) > 0;
}

std::vector<fs::path> files_in(const fs::path& folder, std::span<const std::string> extensions, bool has_masks,
                               std::span<const std::string> input_names) {
  std::vector<fs::path> files;
  std::set<fs::path> visited{fs::canonical(folder)};
  fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
  for (; entry != fs::recursive_directory_iterator(); ++entry) {
    const std::string name = lower_name(entry->path());
    const auto ends_in = [&](const std::string& extension) { return name.ends_with(extension); };
    if ((is_passed_over(name) && !feeds_input(*entry, input_names)) || (has_masks && shows_masks(*entry, name)) ||
        (entry->is_directory() && !visited.insert(fs::canonical(*entry)).second)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file() && std::ranges::any_of(extensions, ends_in)) {
      files.push_back(*entry);
    }
  }
  if (files.empty()) refuse("{} has no file that ends in {}", folder.string(), fmt::join(extensions, ", "));
  std::ranges::sort(files);
  return files;
}

Input make_input(const fs::path& file, fs::path mask_name) {
  const auto bytes = static_cast<int64_t>(fs::file_size(file));
  if (bytes > kMaxUploadBytes) {
    refuse("{} has {} bytes, and the limit for an upload is {}", file.string(), bytes, format_bytes(kMaxUploadBytes));
  }
  const bool is_utf8 = valid_utf8(file) == file.string();
  return {{file, is_utf8 ? file.string() : printable(file.string())}, bytes, std::move(mask_name)};
}

// Each of KiTS19's cases is imaging.nii.gz, so the masks then get as much of the inputs' folders as tells them apart.
void separate_masks(std::vector<Input>& inputs) {
  std::set<fs::path> names;
  const auto has_own_name = [&](const Input& input) {
    const std::optional<ChannelFile> part = as_channel_file(input.mask_name.native());
    return names.insert(input.mask_name).second && (!part || part->channel > 0 || names.insert(part->whole).second);
  };
  if (std::ranges::all_of(inputs, has_own_name)) return;
  const fs::path common = common_folder(inputs);
  for (Input& input : inputs) input.mask_name = whole_path(input.upload.file).lexically_relative(common);
}

}  // namespace

std::string lower_name(const fs::path& path) {
  std::string name = path.filename();
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

// The labels are KiTS19's, the Decathlon's, MLPerf's, the npy format's and 3D Slicer's.
bool is_passed_over(const std::string& name) {
  return name.starts_with('.') || name == "__macosx" || name.starts_with("segmentation.nii") || name == "labelstr" ||
         name == "labelsts" || name.ends_with("_y.npy") || name == "y.npy" || name.ends_with(".seg.nrrd");
}

fs::path whole_path(const fs::path& path) { return fs::absolute(path).lexically_normal(); }

fs::path common_folder(std::span<const Input> inputs) {
  fs::path common = whole_path(inputs.front().upload.file).parent_path();
  for (const Input& input : inputs) {
    while (*whole_path(input.upload.file).lexically_relative(common).begin() == "..") common = common.parent_path();
  }
  return common;
}

std::vector<Input> find_inputs(std::span<const std::string> paths, std::span<const std::string> extensions,
                               bool has_masks, std::span<const std::string> input_names) {
  std::vector<Input> inputs;
  for (const std::string& named : paths) {
    const fs::path path = named;
    if (fs::is_directory(path)) {
      for (const fs::path& file : files_in(path, extensions, has_masks, input_names))
        inputs.push_back(make_input(file, file.lexically_relative(path)));
    } else if (fs::is_regular_file(path)) {
      inputs.push_back(make_input(path, path.filename()));
    } else {
      refuse("{}: {}", named,
             fs::exists(path) ? "it is neither a file nor a folder" : "there is no such file or folder");
    }
  }
  separate_masks(inputs);
  return inputs;
}

std::vector<Input> find_photos(std::vector<std::string> paths, std::span<const std::string> extensions) {
  const auto holds_labels = [](const std::string& path) {
    const fs::path ending = fs::path(lower_name(path)).extension();
    return (ending == ".txt" || ending == ".xml" || ending == ".json" || ending == ".yaml") &&
           fs::is_regular_file(path);
  };
  if (!std::ranges::all_of(paths, holds_labels)) std::erase_if(paths, holds_labels);
  std::vector<Input> inputs = find_inputs(paths, extensions, /*has_masks=*/true);
  std::set<fs::path> seen;
  std::erase_if(inputs, [&](const Input& input) { return !seen.insert(whole_path(input.upload.file)).second; });
  return inputs;
}

}  // namespace traind::trainctl

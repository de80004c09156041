#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace traind {

// Of NIfTI, NRRD and MetaImage files.
inline constexpr std::array<std::string_view, 6> kScanEndings{".nii", ".nii.gz", ".nrrd", ".mha", ".nhdr", ".mhd"};

// nnU-Net keeps the channels of NAME.nii.gz in NAME_0000.nii.gz, NAME_0001.nii.gz and so on.
struct ChannelFile {
  // NAME.nii.gz, in the same folder.
  std::string whole;
  int64_t channel = 0;
};

// Returns nothing if `path` does not name such a channel file.
std::optional<ChannelFile> as_channel_file(std::string_view path);

}  // namespace traind

#pragma once

#include <string>
#include <string_view>

// What the files that are predicted for an input are called. Each stays in the input's folder, if its path has one.
namespace traind {

inline constexpr std::string_view kOverlayEnding = ".overlay.png";

// A volume's mask has its name, and an image's is NAME.png.
std::string mask_name_of(std::string_view input);

// NAME.overlay.png.
std::string overlay_name_of(std::string_view input);

}  // namespace traind

#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace traind {

inline constexpr std::string_view kHubScheme = "hf://";

// A model's files in the cache, which is laid out as huggingface_hub's and shared with it.
struct HubModel {
  std::filesystem::path weights;
  // Empty if there is none to be had, and then `why_no_config` says why.
  std::filesystem::path config;
  std::string why_no_config;
  // Only an image model of Transformers' may have one.
  std::filesystem::path preprocessor;
};

// Downloads what the cache lacks of "hf://owner/name[@revision]". A file enters the cache whole or not at all, and
// several processes may ask at once. A download that broke off is resumed.
// What is cached is never asked for again, so all workers of a job see one model.
HubModel fetch_from_hub(std::string_view address);

}  // namespace traind

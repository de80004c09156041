#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/photo_set.h"

namespace traind {

// What a photo's header tells of how it must be read.
struct PhotoTraits {
  // Of the upright photo. Both are 0 if its header cannot be read.
  uint16_t width = 0;
  uint16_t height = 0;
  bool has_alpha = false;
  bool has_16_bits = false;
};

// A folder of photos for each class. Gives u8, with 1 or 3 channels.
class ImageFolder : public PhotoSet {
 public:
  virtual PhotoTraits traits(int64_t index) const = 0;
};

struct FolderOptions {
  // For a job that has a checkpoint, whose samples must keep their numbers.
  struct Earlier {
    // Calls its argument with the name of each sample that the set had. Those stay samples, even if they are gone or
    // damaged. Null if the checkpoint does not list them.
    std::function<void(const std::function<void(const std::string&)>&)> for_each_name;
  };

  Decoding decoding;
  int threads = 1;
  std::optional<Earlier> earlier;
};

// Reads every photo's header, and refuses a set that has no samples. `classes` is empty for a training set, whose
// sorted folder names become the classes, and which is refused if they do not look like classes. Any other set is given
// those, and may lack some.
std::shared_ptr<const ImageFolder> open_image_folder(const DataRoots& roots, const std::filesystem::path& folder,
                                                     const std::vector<std::string>& classes = {},
                                                     const FolderOptions& options = {});

}  // namespace traind

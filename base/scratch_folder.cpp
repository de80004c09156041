#include "base/scratch_folder.h"

#include <cstdlib>
#include <system_error>

namespace traind {

ScratchFolder::ScratchFolder(const std::string& prefix) {
  std::string path = std::filesystem::temp_directory_path() / (prefix + "-XXXXXX");
  if (!::mkdtemp(path.data())) throw std::system_error(errno, std::generic_category(), "cannot create " + path);
  path_ = path;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace traind

#include "worker/config/locations.h"

namespace traind {

DataRoots open_roots(const std::vector<std::filesystem::path>& roots, const internal::Folders& folders) {
  return DataRoots(roots, folders.uploads());
}

}  // namespace traind

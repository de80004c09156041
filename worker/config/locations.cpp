#include "worker/config/locations.h"

namespace traind {

DataRoots open_roots(const std::vector<std::filesystem::path>& roots, const internal::Folders& folders) {
  DataRoots opened(roots, folders.uploads());
  for (const std::string& path : folders.hidden()) opened.hide(path);
  return opened;
}

}  // namespace traind

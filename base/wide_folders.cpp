#include "base/wide_folders.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/environment.h"

namespace traind {

namespace fs = std::filesystem;

bool is_wide_folder(const fs::path& folder) {
  std::vector<fs::path> homes{"/root", environment_variable("HOME"), fs::path("/home") / folder.filename()};
  if (const passwd* account = ::getpwuid(::geteuid())) homes.emplace_back(account->pw_dir);
  return std::ranges::any_of(homes, [&](const fs::path& home) {
    std::error_code unreadable;
    const fs::path real = fs::weakly_canonical(home, unreadable);
    return std::ranges::mismatch(folder, unreadable ? home : real).in1 == folder.end();
  });
}

}  // namespace traind

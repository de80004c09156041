#include "engine/nn/freezing.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

// "a.b.c" gives "a", "a.b" and "a.b.c".
std::vector<std::string> lineage(const std::string& name) {
  std::vector<std::string> names;
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    names.push_back(name.substr(0, dot));
  }
  names.push_back(name);
  return names;
}

bool matches_any(const std::string& glob, const std::vector<std::string>& names) {
  return std::ranges::any_of(names,
                             [&](const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

bool any_covers(const std::vector<std::string>& globs, const std::string& tensor) {
  return std::ranges::any_of(globs, [&](const std::string& glob) { return glob_covers(glob, tensor); });
}

}  // namespace

bool glob_covers(const std::string& glob, const std::string& tensor) { return matches_any(glob, lineage(tensor)); }

bool Freezing::covers(const std::string& tensor) const {
  return any_covers(globs, tensor) || (lora && !any_covers(lora->unfrozen, tensor));
}

bool Freezing::adapts(const std::string& tensor) const {
  return lora && any_covers(lora->targets, tensor) && !any_covers(globs, tensor) && !any_covers(lora->unfrozen, tensor);
}

void Freezing::check_against(const std::vector<std::string>& tensors) const {
  std::vector<std::string> names;
  for (const std::string& tensor : tensors) std::ranges::move(lineage(tensor), std::back_inserter(names));
  for (const std::string& glob : globs) {
    if (matches_any(glob, names)) continue;
    refuse("model.freeze: {:?} matches no module that has weights; did you mean {:?}?", glob, nearest(glob, names));
  }
}

}  // namespace traind

#include "worker/artifacts/config_file.h"

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

using Json = nlohmann::json;

// Copying and printing recurse.
constexpr int kMostDepth = 32;

}  // namespace

ConfigFile::ConfigFile(std::string name, const File& file) : name_(std::move(name)) {
  if (file.size() > kMostConfigBytes) refuse("its {} is over the limit of {}", name_, format_bytes(kMostConfigBytes));
  const std::string text = file.read_all();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) refuse("its {} is UTF-16; save it as UTF-8", name_);
  try {
    json_ = Json::parse(text);
  } catch (const Json::exception& error) {
    refuse("its {} is not JSON: {}", name_, brief(error.what()));
  }
  if (!json_.is_object()) refuse("its {} is not a JSON object", name_);
  std::vector<const Json*> level{&json_};
  for (int depth = 0; !level.empty(); ++depth) {
    if (depth == kMostDepth) refuse("its {} is nested over {} levels deep", name_, kMostDepth);
    for (const Json* parent : std::exchange(level, {})) {
      for (const Json& child : *parent) {
        if (child.is_structured()) level.push_back(&child);
      }
    }
  }
}

bool ConfigFile::flag(const std::string& key, bool otherwise) const {
  if (has(key) && !json_[key].is_boolean()) refuse_value(key, "true or false");
  return has(key) ? json_[key].get<bool>() : otherwise;
}

double ConfigFile::number(const std::string& key, double otherwise) const {
  if (has(key) && !json_[key].is_number()) refuse_value(key, "a number");
  return has(key) ? json_[key].get<double>() : otherwise;
}

std::string ConfigFile::text(const std::string& key, const std::string& otherwise) const {
  if (has(key) && !json_[key].is_string()) refuse_value(key, "a string");
  return has(key) ? json_[key].get<std::string>() : otherwise;
}

void ConfigFile::refuse_value(const std::string& key, std::string_view wanted) const {
  refuse("in its {}, {} is {}, and must be {}", name_, key, brief(json_.value(key, Json())), wanted);
}

std::string brief(const Json& value) {
  constexpr size_t kMostBytes = 160;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() > kMostBytes ? text.substr(0, kMostBytes) + "..." : text;
}

}  // namespace traind

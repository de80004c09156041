#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/file.h"

namespace traind {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kPreprocessorFile = "preprocessor_config.json";
inline constexpr int64_t kMostConfigBytes = 16 << 20;

// One of the JSON files beside a model's weights. Its refusals name the file and the key.
class ConfigFile {
 public:
  // Refuses anything but a JSON object.
  ConfigFile(std::string name, const File& file);

  const nlohmann::json& json() const { return json_; }
  // A key that is null counts as missing.
  bool has(const std::string& key) const { return json_.contains(key) && !json_[key].is_null(); }

  // Each of these refuses a value of another kind.
  bool flag(const std::string& key, bool otherwise) const;
  double number(const std::string& key, double otherwise) const;
  std::string text(const std::string& key, const std::string& otherwise) const;

  // `wanted` says what the key must be.
  [[noreturn]] void refuse_value(const std::string& key, std::string_view wanted) const;

 private:
  std::string name_;
  nlohmann::json json_;
};

// The value as JSON, cut to a length that suits a message.
std::string brief(const nlohmann::json& value);

}  // namespace traind

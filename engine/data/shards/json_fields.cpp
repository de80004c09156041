#include "engine/data/shards/json_fields.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

namespace traind {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxPathBytes = 256;

// RapidJSON chooses the names of its methods.
// NOLINTBEGIN(readability-identifier-naming, bugprone-derived-method-shadowing-base-method)
class FieldHandler : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, FieldHandler> {
 public:
  explicit FieldHandler(const std::function<void(SampleField)>& take) : take_(take) {}

  bool Bool(bool flag) { return add(flag ? "true" : "false"); }
  // Numbers come this way too.
  bool String(const char* text, rapidjson::SizeType bytes, bool /*copies*/) { return add({text, bytes}); }

  bool StartObject() {
    starts_.push_back(path_.size());
    return starts_.size() + lists_ <= kMaxDepth;
  }
  bool Key(const char* text, rapidjson::SizeType bytes, bool /*copies*/) {
    path_.resize(starts_.back());
    path_.append(path_.empty() ? "" : ".").append(text, bytes);
    return true;
  }
  bool EndObject(rapidjson::SizeType /*members*/) {
    path_.resize(starts_.back());
    starts_.pop_back();
    item_.reset();
    return true;
  }

  bool StartArray() {
    item_.reset();
    return starts_.size() + ++lists_ <= kMaxDepth;
  }
  bool EndArray(rapidjson::SizeType items) {
    if (--lists_ == 0 && items > 0) give(items == 1 ? item_ : std::nullopt);
    item_.reset();
    return true;
  }

 private:
  bool add(std::string_view text) {
    item_ = std::ssize(text) > kMaxLabelBytes ? std::nullopt : std::optional<std::string>(text);
    if (lists_ == 0) give(item_);
    return true;
  }
  void give(const std::optional<std::string>& value) const {
    if (path_.size() <= kMaxPathBytes) take_({path_, value});
  }

  const std::function<void(SampleField)>& take_;
  std::string path_;
  // How long the path was at each object that is open.
  std::vector<size_t> starts_;
  size_t lists_ = 0;
  std::optional<std::string> item_;
};
// NOLINTEND(readability-identifier-naming, bugprone-derived-method-shadowing-base-method)

}  // namespace

bool for_each_json_field(std::string_view text, const std::function<void(SampleField)>& take) {
  // Python writes NaN, which is not JSON, for a cell that a table lacks.
  constexpr unsigned kFlags = rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseNanAndInfFlag;
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::EncodedInputStream<rapidjson::UTF8<>, rapidjson::MemoryStream> stream(bytes);
  FieldHandler handler(take);
  return !rapidjson::Reader().Parse<kFlags>(stream, handler).IsError();
}

}  // namespace traind

#include "worker/onnx/notes.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace traind::onnx {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Notes, state_dict, tied, parameters, buffers, constants, frozen,
                                                detached, padding_rows, label_smoothing)

namespace {

constexpr const char* kKey = "traind.notes";

}  // namespace

std::optional<Notes> read_notes(const pb::ModelProto& model) {
  const std::string* text = find_metadata(model, kKey);
  if (text == nullptr) return std::nullopt;
  try {
    return nlohmann::json::parse(*text).get<Notes>();
  } catch (const nlohmann::json::exception& error) {
    refuse("its metadata {} is malformed: {}", kKey, error.what());
  }
}

void write_notes(const Notes& notes, pb::ModelProto& model) {
  try {
    set_metadata(model, kKey, nlohmann::json(notes).dump());
  } catch (const nlohmann::json::type_error&) {
    refuse("the name of one of its tensors is not UTF-8");
  }
}

}  // namespace traind::onnx

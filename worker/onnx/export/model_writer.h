#pragma once

#include "worker/onnx/export/export.h"
#include "worker/onnx/model_file.h"

namespace traind::onnx {

using ReadFloats = std::function<std::vector<float>()>;

// `weights` reads the elements of the initialisers that it names, in place of any that `model` has for them. Throws
// kFailedPrecondition, before it reads any, if the file would be over protobuf's limit of 2 GiB.
Export export_of(pb::ModelProto model, std::map<std::string, ReadFloats> weights);

}  // namespace traind::onnx

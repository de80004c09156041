#pragma once

// What PyTorch's dynamo exporter records on each node. All of it is empty for another exporter's.

#include "worker/onnx/model_file.h"

namespace traind::onnx {

// The PyTorch call that the node was made from, such as
// "%y : [num_users=1] = call_function[target=...](args = (%x, [8], %p_ln_weight), kwargs = {})".
std::string call_of(const pb::NodeProto& node);
// The module that made the call, such as "blocks.3.attn".
std::string caller_of(const pb::NodeProto& node);
void clear_metadata(pb::NodeProto& node);

// The call above gives "x" and "p_ln_weight".
std::vector<std::string> tensor_arguments(const std::string& call);
// The first list of integers among the arguments. The call above gives 8.
std::vector<int64_t> list_argument(const std::string& call);
// One of a call's arguments as it is written, by its position or else by its keyword. Empty if it was left out.
std::string argument_of(const std::string& call, size_t position, std::string_view keyword);

}  // namespace traind::onnx

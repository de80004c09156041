#include "worker/onnx/dynamo_metadata.h"

#include <fmt/format.h>

#include <sstream>

#include "base/error.h"

namespace traind::onnx {
namespace {

// ONNX 1.12's messages lack metadata_props, so it is among their unknown fields.
constexpr int kGraphNotes = 16;
constexpr int kNodeNotes = 9;

std::string note_of(const google::protobuf::UnknownFieldSet& fields, int number, std::string_view key) {
  for (int index = 0; index < fields.field_count(); ++index) {
    const google::protobuf::UnknownField& field = fields.field(index);
    pb::StringStringEntryProto entry;
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        entry.ParseFromString(field.length_delimited()) && entry.key() == key) {
      return entry.value();
    }
  }
  return "";
}

}  // namespace

std::string call_of(const pb::NodeProto& node) {
  return note_of(node.unknown_fields(), kNodeNotes, "pkg.torch.onnx.fx_node");
}

// The scopes are written as ['', 'blocks.3', 'blocks.3.attn', 'linear_5'], where the last is the call itself.
std::string caller_of(const pb::NodeProto& node) {
  const std::string scopes = note_of(node.unknown_fields(), kNodeNotes, "pkg.torch.onnx.name_scopes");
  const size_t end = scopes.rfind("', '");
  if (end == std::string::npos || end == 0) return "";
  const size_t begin = scopes.rfind('\'', end - 1) + 1;
  return scopes.substr(begin, end - begin);
}

void clear_metadata(pb::NodeProto& node) { node.mutable_unknown_fields()->DeleteByNumber(kNodeNotes); }

std::vector<std::string> tensor_arguments(const std::string& call) {
  std::vector<std::string> names;
  for (size_t at = call.find("(args"); (at = call.find('%', at)) != std::string::npos;) {
    ++at;
    names.push_back(call.substr(at, call.find_first_of(",)]", at) - at));
  }
  return names;
}

std::vector<int64_t> list_argument(const std::string& call) {
  const size_t open = call.find('[', call.find("(args"));
  std::istringstream text(open == std::string::npos ? "" : call.substr(open));
  std::vector<int64_t> numbers;
  char mark = 0;
  for (int64_t number = 0; text >> mark && mark != ']' && text >> number;) numbers.push_back(number);
  return numbers;
}

// This serves for calls that have no list among the arguments up to the wanted one.
std::string argument_of(const std::string& call, size_t position, std::string_view keyword) {
  const auto word_at = [&](size_t at) { return call.substr(at, call.find_first_of(",)}", at) - at); };
  constexpr std::string_view kOpening = "(args = (";
  const size_t keywords = call.find("), kwargs = {");
  size_t at = call.find(kOpening);
  if (at == std::string::npos || keywords == std::string::npos) return "";
  for (at += kOpening.size(); position > 0 && at < keywords; --position)
    at = std::min(call.find(", ", at), keywords) + 2;
  if (at < keywords) return word_at(at);
  at = call.find(fmt::format("{}: ", keyword), keywords);
  return at == std::string::npos ? "" : word_at(at + keyword.size() + 2);
}

// The exporter's signature has lines such as: b_bn_running_mean: BUFFER target='bn.running_mean' persistent=True
ExportSignature signature_of(const pb::GraphProto& graph) {
  ExportSignature signature;
  std::istringstream lines(
      note_of(graph.unknown_fields(), kGraphNotes, "pkg.torch.export.ExportedProgram.graph_signature"));
  for (std::string line; std::getline(lines, line);) {
    const size_t open = line.find('\'');
    const std::string target = line.substr(open + 1, line.rfind('\'') - open - 1);
    const auto is_of = [&](std::string_view kind) {
      return line.find(fmt::format(": {} target='", kind)) != std::string::npos;
    };
    if (is_of("PARAMETER") || is_of("BUFFER")) signature.targets[line.substr(0, line.find(':'))] = target;
    if (is_of("PARAMETER")) signature.parameters.insert(target);
    if (is_of("BUFFER")) (line.ends_with("persistent=True") ? signature.buffers : signature.constants).insert(target);
    if (is_of("CONSTANT_TENSOR")) signature.constants.insert(target);
    if (is_of("BUFFER_MUTATION")) signature.mutated.insert(target);
  }
  return signature;
}

// The exporter's metadata gives the result and the tensor different names. A node that takes both is ambiguous.
void separate_names(pb::GraphProto& graph) {
  std::set<std::string> tensors;
  for (const pb::TensorProto& tensor : graph.initializer()) tensors.insert(tensor.name());
  const ExportSignature signature = signature_of(graph);
  if (signature.targets.empty()) return;
  std::set<std::string> shared;
  const auto renamed = [](const std::string& name) { return name + "/result"; };
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (std::string& input : *node.mutable_input()) {
      if (!shared.contains(input)) continue;
      const std::vector<std::string> arguments = tensor_arguments(call_of(node));
      if (std::ranges::count(arguments, input) == 0) continue;
      if (std::ranges::count(arguments, "b_" + input) + std::ranges::count(arguments, "p_" + input) > 0) {
        refuse("the graph has two values named {:?}; give the module's tensor another name", input);
      }
      input = renamed(input);
    }
    for (std::string& output : *node.mutable_output()) {
      if (tensors.contains(output)) output = renamed(*shared.insert(output).first);
    }
  }
  for (pb::ValueInfoProto& output : *graph.mutable_output()) {
    if (shared.contains(output.name())) output.set_name(renamed(output.name()));
  }
}

}  // namespace traind::onnx

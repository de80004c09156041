// Protobuf serialises only what is in memory. So the messages are written without the weights' elements, and the fields
// that enclose those are framed here.

#include "worker/onnx/export/model_writer.h"

#include <fcntl.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/error.h"
#include "base/text.h"

namespace traind::onnx {
namespace {

// What precedes the `size` bytes of a nested message or a string.
std::string field_head(int number, int64_t size) {
  using Wire = google::protobuf::internal::WireFormatLite;
  using Coder = google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end = Coder::WriteTagToArray(Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED), bytes.data());
  return {bytes.data(), Coder::WriteVarint64ToArray(size, end)};
}

struct Weight {
  Weight(pb::TensorProto tensor, ReadFloats read_floats)
      : read(std::move(read_floats)),
        is_double(tensor.data_type() == pb::TensorProto::DOUBLE),
        bytes(shape_of(tensor).count() * (is_double ? 8 : 4)) {
    set_bytes(tensor, "");
    tensor.clear_raw_data();
    head = tensor.SerializeAsString() + field_head(pb::TensorProto::kRawDataFieldNumber, bytes);
    head.insert(0, field_head(pb::GraphProto::kInitializerFieldNumber, std::ssize(head) + bytes));
  }

  void write_to(File& file) const {
    const std::vector<float> values = read();
    if (std::ssize(values) * (is_double ? 8 : 4) != bytes) fail(ErrorCode::kInternal, "a weight has another size");
    file.write(std::as_bytes(std::span(head)));
    if (!is_double) return file.write(std::as_bytes(std::span(values)));
    const std::vector<double> wide(values.begin(), values.end());
    file.write(std::as_bytes(std::span(wide)));
  }

  ReadFloats read;
  bool is_double;
  int64_t bytes;
  // All of the initialiser's field that comes before its elements.
  std::string head;
};

}  // namespace

Export export_of(pb::ModelProto model, std::map<std::string, ReadFloats> weights) {
  const auto message_bytes = static_cast<int64_t>(model.SpaceUsedLong());
  google::protobuf::RepeatedPtrField<pb::TensorProto> tensors;
  tensors.Swap(model.mutable_graph()->mutable_initializer());
  std::vector<Weight> streamed;
  int64_t weight_bytes = 0;
  int64_t largest = 0;
  for (pb::TensorProto& tensor : tensors) {
    if (const auto found = weights.find(tensor.name()); found != weights.end()) {
      const Weight& weight = streamed.emplace_back(std::move(tensor), std::move(found->second));
      weight_bytes += std::ssize(weight.head) + weight.bytes;
      largest = std::max(largest, weight.bytes);
    } else {
      model.mutable_graph()->add_initializer()->Swap(&tensor);
    }
  }
  if (const int64_t size = static_cast<int64_t>(model.ByteSizeLong()) + weight_bytes; size > INT32_MAX - 16) {
    fail(ErrorCode::kFailedPrecondition, "the model takes {}, and one ONNX file holds 2 GiB; export it as safetensors",
         format_bytes(size));
  }

  const std::unique_ptr<pb::GraphProto> graph(model.release_graph());
  std::string head = model.SerializeAsString();
  head += field_head(pb::ModelProto::kGraphFieldNumber, static_cast<int64_t>(graph->ByteSizeLong()) + weight_bytes);
  graph->AppendToString(&head);
  // The messages, and their bytes as the string grows. A weight is there twice while it is transposed or widened.
  const int64_t bytes = message_bytes + 2 * std::ssize(head) + 2 * largest;
  return {bytes, [head = std::move(head), streamed = std::move(streamed)](const std::filesystem::path& path) {
            File file = File::open(path, O_WRONLY | O_CREAT | O_EXCL);
            file.write(std::as_bytes(std::span(head)));
            for (const Weight& weight : streamed) weight.write_to(file);
          }};
}

}  // namespace traind::onnx

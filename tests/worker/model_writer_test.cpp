#include "worker/onnx/export/model_writer.h"

#include <fcntl.h>

#include "tests/support.h"

namespace traind::onnx {
namespace {

pb::TensorProto& add_tensor(pb::ModelProto& model, const std::string& name, int type, int64_t count) {
  pb::TensorProto& tensor = *model.mutable_graph()->add_initializer();
  tensor.set_name(name);
  tensor.set_data_type(type);
  tensor.add_dims(count);
  return tensor;
}

TEST(ModelWriter, WritesWhatProtobufWould) {
  const std::vector<float> values(50'000, 1.5F);
  pb::ModelProto model;
  set_metadata(model, "key", "value");
  add_tensor(model, "constant", pb::TensorProto::INT64, 1).add_int64_data(7);
  add_tensor(model, "narrow", pb::TensorProto::FLOAT, std::ssize(values)).set_data_location(pb::TensorProto::EXTERNAL);
  add_tensor(model, "wide", pb::TensorProto::DOUBLE, std::ssize(values));
  const ScratchFolder folder;
  const auto read = [&] { return std::vector(values); };
  export_of(model, {{"narrow", read}, {"wide", read}}).write(folder.path / "model.onnx");

  for (const int index : {1, 2}) set_floats(*model.mutable_graph()->mutable_initializer(index), values);
  pb::ModelProto written;
  ASSERT_TRUE(written.ParseFromString(File::open(folder.path / "model.onnx", O_RDONLY).read_all()));
  EXPECT_TRUE(written.SerializeAsString() == model.SerializeAsString());
}

TEST(ModelWriter, NeedsMemoryForOneWeightAndRefusesOverTwoGibibytes) {
  constexpr int64_t kWeightBytes = 64 << 20;
  pb::ModelProto model;
  std::map<std::string, ReadFloats> never_read;
  const auto add_weight = [&] {
    never_read[add_tensor(model, std::to_string(never_read.size()), pb::TensorProto::FLOAT, kWeightBytes / 4).name()];
  };
  while (never_read.size() < 31) add_weight();
  EXPECT_LT(export_of(model, never_read).bytes, 2 * kWeightBytes + (1 << 20));
  add_weight();
  EXPECT_THAT(error_of([&] { export_of(model, never_read); }),
              testing::HasSubstr("one ONNX file holds 2 GiB; export it as safetensors"));
}

}  // namespace
}  // namespace traind::onnx

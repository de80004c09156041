#include "engine/checkpoint/safetensors.h"

#include <fcntl.h>
#include <xxhash.h>

#include "tests/support.h"

namespace traind {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using Type = SafetensorsWriter::Type;

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

class Safetensors : public testing::Test {
 protected:
  SafetensorsReader open(const std::string& bytes) {
    write_file(path, bytes);
    return SafetensorsReader(File::open(path, O_RDONLY));
  }

  ScratchFolder scratch;
  std::filesystem::path path = scratch.path / "file";
};

TEST_F(Safetensors, WritesThePublishedLayoutAndHashesIt) {
  SafetensorsWriter writer(path, {{"n", Type::kI64, {}}, {"w", Type::kF32, {1, 2}}}, {{"k", "v"}});
  writer.write(std::vector<int64_t>{3});
  writer.write(std::vector<float>{1, -2});
  const SafetensorsWriter::Written written = writer.finish();

  const std::string expected =
      file_of(R"({"__metadata__":{"k":"v"},"n":{"data_offsets":[0,8],"dtype":"I64","shape":[]},)"
              R"("w":{"data_offsets":[8,16],"dtype":"F32","shape":[1,2]}}  )",
              "\3\0\0\0\0\0\0\0\0\0\x80\x3f\0\0\0\xc0"s);
  EXPECT_EQ(File::open(path, O_RDONLY).read_all(), expected);
  EXPECT_EQ(written.bytes, expected.size());
  EXPECT_EQ(written.xxh3, XXH3_64bits(expected.data(), expected.size()));
  EXPECT_EQ(open(expected).metadata().at("k"), "v");
}

TEST_F(Safetensors, TheWriterAcceptsOnlyWhatWasAnnounced) {
  SafetensorsWriter writer(path, {{"w", Type::kF32, {2}}}, {});
  EXPECT_THROW(writer.write(std::vector<float>{1}), Error);
  EXPECT_THROW(writer.write(std::vector<int64_t>{1}), Error);
  EXPECT_THAT(error_of([&] { writer.finish(); }), HasSubstr("lacks w"));
}

TEST_F(Safetensors, ReadsEveryTypeAsFloat) {
  const Metadata minus_three{{"F16", "\0\xc2"s},
                             {"BF16", "\x40\xc0"s},
                             {"F32", "\0\0\x40\xc0"s},
                             {"F64", "\0\0\0\0\0\0\x08\xc0"s},
                             {"I64", "\xfd\xff\xff\xff\xff\xff\xff\xff"s}};
  for (const auto& [dtype, bytes] : minus_three) {
    const SafetensorsReader reader = open(file_of(
        fmt::format(R"({{"a":{{"dtype":"{}","shape":[1],"data_offsets":[0,{}]}}}})", dtype, bytes.size()), bytes));
    EXPECT_THAT(reader.read("a", {1}), ElementsAre(-3)) << dtype;
    EXPECT_THAT(error_of([&] { reader.read("a", {1, 1}); }), HasSubstr("no tensor a of shape [1,1]"));
  }
}

TEST_F(Safetensors, RefusesAHeaderThatDisagreesWithTheFile) {
  const auto refusal = [&](const std::string& bytes) { return error_of([&] { open(bytes); }); };
  const auto tensor = [](const std::string& shape, const std::string& offsets, const std::string& dtype = "F32") {
    return file_of(fmt::format(R"({{"a":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype, shape, offsets),
                   "12345678");
  };
  EXPECT_THAT(refusal(""), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal("version https://git-lfs.github.com/spec/v1"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal(file_of("[1]", "")), HasSubstr("malformed"));
  EXPECT_THAT(refusal(tensor("[3]", "[0,12]")), HasSubstr("truncated"));
  EXPECT_THAT(refusal(tensor("[3]", "[0,8]")), HasSubstr("do not fit"));
  EXPECT_THAT(refusal(tensor("[1]", "[4,8]")), HasSubstr("gap"));
  EXPECT_THAT(refusal(tensor("[-2]", "[8,0]")), HasSubstr("whole number"));
  EXPECT_THAT(refusal(tensor("[4294967296,4294967296]", "[0,0]")), HasSubstr("too large"));
  EXPECT_THAT(refusal(tensor("[8]", "[0,8]", "F8_E4M3")), HasSubstr("dtype F8_E4M3"));
}

}  // namespace
}  // namespace traind

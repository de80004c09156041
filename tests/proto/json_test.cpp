#include "proto/json.h"

#include <gmock/gmock.h>
#include <google/protobuf/util/json_util.h>

#include <cmath>
#include <limits>
#include <random>

#include "traind/v1/job_service.pb.h"

namespace traind {
namespace {

std::string protobufs_own(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  EXPECT_TRUE(google::protobuf::util::MessageToJsonString(message, &text, options).ok());
  return text;
}

TEST(Json, LongListsArePrintedAsProtobufPrintsThem) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  v1::PredictResponse answer;
  for (int index = 0; index < 300; ++index) answer.add_classes("\"predictions\":[] \x1b é" + std::to_string(index));
  answer.add_predictions()->set_error("unreadable");
  v1::Prediction& prediction = *answer.add_predictions();
  prediction.set_path(R"("values":[])");
  for (int index = 0; index < 300; ++index) prediction.add_values(static_cast<float>(index) / 4);
  for (const float special : {std::nanf(""), kInfinity, -kInfinity}) prediction.add_values(special);
  answer.add_masks()->set_data("bytes");
  EXPECT_EQ(to_json(answer), protobufs_own(answer));

  v1::Profile profile;
  profile.add_shape(8);
  for (int index = 0; index < 300; ++index) profile.add_kernels()->set_bytes(index);
  EXPECT_EQ(to_json(profile), protobufs_own(profile));
}

TEST(Json, FloatsOfALongListComeBackToTheBit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::uniform_real_distribution<float> exponent(-140, 120);
  v1::Prediction written;
  for (int index = 0; index < 2000; ++index) written.add_probabilities(std::exp2(exponent(random)));
  v1::Prediction read;
  from_json(to_json(written), read);
  EXPECT_THAT(read.probabilities(), testing::ElementsAreArray(written.probabilities()));
}

}  // namespace
}  // namespace traind

#include "proto/job_file.h"

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"
#include "proto/json.h"
#include "traind/v1/job.pb.h"

namespace traind {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

void expect_refusal(const std::string& text, const std::string& cause) {
  EXPECT_THAT([&] { parse_job_file(text); }, ThrowsMessage<Error>(HasSubstr(cause))) << text.substr(0, 100);
}

TEST(JobFile, ReadsEveryKindOfField) {
  const v1::JobSpec spec = parse_job_file(R"({
    "name": "p\u00e9ts", "labels": {"a.b": "c"}, "seed": 4294967295, "priority": -3,
    "data": {"mean": [0.1, 0.2], "shuffle": false}, "phases": [{"epochs": 2}, {"data": {"crop_pct": 1}}]})");
  EXPECT_EQ(spec.name(), "p\xC3\xA9ts");
  EXPECT_EQ(spec.labels().at("a.b"), "c");
  EXPECT_EQ(spec.seed(), 4294967295U);
  EXPECT_EQ(spec.priority(), -3);
  EXPECT_THAT(spec.data().mean(), ElementsAre(0.1, 0.2));
  EXPECT_TRUE(spec.data().has_shuffle());
  EXPECT_EQ(spec.phases(1).data().crop_pct(), 1);
  EXPECT_FALSE(spec.has_batch());
}

TEST(JobFile, OtherSpellingsGiveTheSameSpec) {
  const std::string clean = to_json(parse_job_file(R"({"max_steps": 100, "data": {"std": [0.5]}})"));
  for (const char* text : {
           "\xEF\xBB\xBF{\r\n\"max_steps\": 100,\r\n\"data\": {\"std\": [0.5]}\r\n}\r\n",
           R"({"$schema": "job.schema.json", "max_steps": 100, "data": {"std": [0.5]}})",
           R"({"maxSteps": 1e2, "data": {"std": 0.5}})",
           R"({"max_steps": "100", "batch": null, "data": {"std": ["0.5"]}})",
       }) {
    EXPECT_EQ(to_json(parse_job_file(text)), clean) << text;
  }
}

TEST(JobFile, BadSyntaxIsPlaced) {
  expect_refusal("{\n  \"batch\": 1,\n}", "line 3, column 1: unexpected '}'");
  expect_refusal("{\r\n  \"batch\": 1,\r\n}", "line 3, column 1");
  expect_refusal("\xEF\xBB\xBF{'batch': 1}", "line 1, column 2");
  expect_refusal(R"({"optimizer": {"lr": NaN}})", "line 1, column 22");
  expect_refusal(R"({"batch": 1e999})", "too large");
  expect_refusal("{\"name\": \"caf\xE9\"}", "UTF-8 byte");
  expect_refusal(std::string("{}\n") + '\0' + "{}", "line 2, column 1: a NUL byte");
  expect_refusal("{", "unexpected end of input");
  expect_refusal(" \n", "empty");
}

TEST(JobFile, DuplicateKeysAreNamed) {
  expect_refusal(R"({"phases": [{"size": 1}, {"size": 1, "size": 2}]})", R"(duplicate key "phases.1.size")");
  expect_refusal(R"({"max_steps": 1, "maxSteps": 2})", R"(duplicate key "max_steps")");
}

TEST(JobFile, UnknownFieldsComeWithTheNearestKnownOne) {
  expect_refusal(R"({"optimiser": {}})", R"("optimiser"; did you mean "optimizer"?)");
  expect_refusal(R"({"phases": [{"data": {"shufle": null}}]})",
                 R"("phases.0.data.shufle"; did you mean "phases.0.data.shuffle"?)");
  expect_refusal(R"({"lr": 0.1})", R"(did you mean "optimizer.lr"?)");
  expect_refusal(R"({"lr_end": 0.1})", R"(did you mean "phases.0.lr_end"?)");
  expect_refusal(R"({"data": {"batch": 8}})", R"("data.batch"; did you mean "batch"?)");
}

TEST(JobFile, WrongTypesAreNamed) {
  expect_refusal("[]", "a job must be an object");
  expect_refusal(R"({"model": "resnet18"})", R"(model must be an object such as {"name": ...})");
  expect_refusal(R"({"batch": "big"})", R"(batch must be a number, not "big")");
  expect_refusal(R"({"batch": true})", "batch must be a number");
  expect_refusal(R"({"epochs": 1.5})", "epochs must be a whole number");
  expect_refusal(R"({"epochs": 2147483648})", "epochs is out of range");
  expect_refusal(R"({"seed": -1})", "seed is out of range");
  expect_refusal(R"({"data": {"shuffle": 0}})", "data.shuffle must be true or false");
  expect_refusal(R"({"data": {"mean": [1, null]}})", "data.mean.1 must be a number");
  expect_refusal(R"({"labels": {"run": 3}})", "labels.run must be a string");
  expect_refusal(R"({"phases": {"epochs": 1}})", "phases must be a list");
  for (const std::string word : {"NaN", "Infinity", "-Infinity"}) {
    expect_refusal(R"({"optimizer": {"lr": ")" + word + "\"}}", "optimizer.lr must be a finite number");
  }
}

TEST(JobFile, LimitsHoldExactly) {
  const std::string largest = "{}" + std::string(kMaxJobFileBytes - 2, ' ');
  EXPECT_NO_THROW(parse_job_file(largest));
  expect_refusal(largest + " ", "1 MiB");
  expect_refusal(std::string(32, '[') + std::string(32, ']'), "must be an object");
  expect_refusal(std::string(33, '[') + std::string(33, ']'), "32 levels");
  expect_refusal(std::string(100'000, '['), "32 levels");
}

TEST(Override, SetsAndUnsetsFields) {
  v1::JobSpec spec = parse_job_file(R"({"epochs": 3, "labels": {"old": "x"}, "phases": [{"epochs": 1}]})");
  for (const char* assignment : {"optimizer.lr=.1", "phases.0.size=64", "phases.1.epochs=2", "epochs=null", "name=1.10",
                                 "data.train=a=b", R"(model.name="resnet18")", "labels.a.b=true", "labels.old=null",
                                 "data.mean=0.5", "shape=[8, 9]", "shape.1=7"}) {
    override_field(spec, assignment);
  }
  EXPECT_EQ(to_json(spec), to_json(parse_job_file(R"({
    "optimizer": {"lr": 0.1}, "phases": [{"epochs": 1, "size": 64}, {"epochs": 2}], "name": "1.10", "shape": [8, 7],
    "data": {"train": "a=b", "mean": [0.5]}, "model": {"name": "resnet18"}, "labels": {"a.b": "true"}})")));
}

TEST(Override, RefusalsLeaveTheSpecAlone) {
  v1::JobSpec spec;
  for (const auto& refusal : std::initializer_list<std::pair<const char*, const char*>>{
           {"batch", "FIELD=VALUE"},
           {"batch=", "batch must be a number"},
           {"optimizer.lrr=1", R"(did you mean "optimizer.lr")"},
           {"optimizer.lr=nan", "finite"},
           {"batch.size=1", "batch is a single value"},
           {"phases.999999999.size=1", "phases is a list of 0"},
           {"phases.size=1", "phases is a list of 0"},
           {R"(model={"name": "a", "name": "b"})", "duplicate"},
           {"name=\xFF", "UTF-8"},
       }) {
    EXPECT_THAT([&] { override_field(spec, refusal.first); }, ThrowsMessage<Error>(HasSubstr(refusal.second)));
    EXPECT_EQ(spec.ByteSizeLong(), 0U);
  }
}

TEST(Json, PrintsSnakeCaseAndZerosAndReadsThemBack) {
  v1::Job job;
  job.set_planned_bytes(5);
  job.mutable_spec()->set_seed(0);
  const std::string text = to_json(job);
  EXPECT_THAT(text,
              AllOf(HasSubstr(R"("total_steps":0)"), HasSubstr(R"("planned_bytes":"5")"), HasSubstr(R"("seed":0)")));
  v1::Job read;
  from_json(text, read);
  EXPECT_EQ(read.SerializeAsString(), job.SerializeAsString());
  EXPECT_THROW(from_json("{", read), Error);
}

}  // namespace
}  // namespace traind

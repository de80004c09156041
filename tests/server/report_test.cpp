#include "server/service/evaluation_reply.h"
#include "tests/server/support.h"

namespace traind {
namespace {

using testing::HasSubstr;
using testing::Not;

// Every list is as long as a worker makes it, and every name takes five times its size once it is escaped.
v1::Validation largest_evaluation() {
  const auto name = [](int number) { return fmt::format("{}<script>{}", number, std::string(130, '&')); };
  v1::Validation evaluation;
  for (int number = 0; number < 4096; ++number) {
    v1::ClassScores& one = *evaluation.add_classes();
    one.set_name(name(number));
    for (const char* score : {"precision", "recall", "f1"}) (*one.mutable_scores())[score] = 0.5;
  }
  for (int number = 0; number < 2700; ++number) {
    v1::ConfusionCell& cell = *evaluation.add_confusion();
    cell.set_label(name(number));
    cell.set_predicted(name(number + 1));
    cell.set_count(1);
  }
  for (int number = 0; number < 1000; ++number) {
    v1::Mistake& mistake = *evaluation.add_mistakes();
    mistake.set_path(std::string(1000, '"'));
    mistake.set_label(name(number));
    mistake.set_thumbnail(std::string(8000, 'x'));
  }
  return evaluation;
}

TEST(EvaluationReply, StaysUnderGrpcsLimitWhateverIsAskedFor) {
  const v1::Validation evaluation = largest_evaluation();
  for (const char* asked : {"thumbnails: true", "report: true", "report: true thumbnails: true"}) {
    const auto request = parse<v1::EvaluateJobRequest>(asked);
    const v1::Validation reply = evaluation_reply(request, {}, evaluation);
    EXPECT_LT(reply.ByteSizeLong(), 4 << 20) << asked;
    EXPECT_EQ(reply.classes_size(), 4096) << asked;
    EXPECT_EQ(reply.mistakes(0).label(), evaluation.mistakes(0).label()) << asked;
    EXPECT_EQ(reply.report().empty(), !request.report());
    if (!request.report()) {
      EXPECT_EQ(reply.mistakes_size(), 1000);
      EXPECT_EQ(reply.mistakes(0).thumbnail().size(), 8000);
      continue;
    }
    EXPECT_TRUE(reply.report().ends_with("</html>\n"));
    EXPECT_THAT(reply.report(), HasSubstr("more are left out"));
    EXPECT_THAT(reply.report(), Not(HasSubstr("<script")));
  }
}

}  // namespace
}  // namespace traind

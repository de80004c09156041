#include <gmock/gmock.h>

#include "client/trainctl/csv.h"
#include "client/trainctl/progress.h"
#include "client/trainctl/terminal.h"

namespace traind::trainctl {
namespace {

TEST(Terminal, ControlCodesAndInvalidBytesBecomeText) {
  EXPECT_EQ(printable("a\x1b[2J\r\n\x7f"), R"(a\x1b[2J\x0d\x0a\x7f)");
  EXPECT_EQ(printable(std::string_view("\0", 1)), R"(\x00)");
  EXPECT_EQ(printable("\u009b \x9b \xe2\x82"), R"(\xc2\x9b \x9b \xe2\x82)");
  EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae'}), R"(\xe2\x80\xae)");  // Right-to-left override.
  EXPECT_EQ(printable("café 猫"), "café 猫");
  EXPECT_EQ(printable_lines("a\tb\r\n"), "a\tb\\x0d\n");
}

TEST(Csv, TextStaysTextAndNegativeNumbersStayNumbers) {
  for (const char* plain : {"", "cat", "a=b", "-1", "-0.5", "café"}) EXPECT_EQ(csv_cell(plain), plain);
  for (const std::string formula : {"=1+1", "+1", "-1+2", "-", "-inf", "-1.2.3", "@SUM(A1)", "  =1"}) {
    EXPECT_EQ(csv_cell(formula), "'" + formula);
  }
  EXPECT_EQ(csv_cell("\t=1"), "\"'\t=1\"");
  EXPECT_EQ(csv_cell("\r=1"), "\"'\r=1\"");
  EXPECT_EQ(csv_cell("a,\"b\"\nc"), "\"a,\"\"b\"\"\nc\"");
  EXPECT_EQ(csv_cell("a;=1"), "\"a;=1\"");
  EXPECT_EQ(csv_cell("\x1b[2J"), R"(\x1b[2J)");
}

TEST(Terminal, WideCharactersTakeTwoColumns) {
  EXPECT_EQ(fit("猫猫猫猫", 8), "猫猫猫猫");
  EXPECT_EQ(fit("猫猫猫猫", 6), "猫...");
  Table table;
  table.add({"猫", "1", ""});
  table.add({"dog\n", "2", "x"});
  EXPECT_EQ(table.to_string(), "猫       1\ndog\\x0a  2  x\n");
}

TEST(Terminal, DurationsShowTheirTwoLargestUnits) {
  EXPECT_EQ(format_duration(0.2), "0s");
  EXPECT_EQ(format_duration(59.7), "1m00s");
  EXPECT_EQ(format_duration(7385), "2h03m");
}

TEST(ProgressBar, FitsEveryWidth) {
  v1::Job job;
  job.set_step(234);
  job.set_total_steps(468);
  job.set_epoch(1);
  job.set_loss(0.41237);
  job.set_eta_seconds(125);
  job.set_samples_per_second(312.4);
  job.mutable_memory()->set_cached_bytes(200 << 20);
  EXPECT_EQ(progress_bar(job, 79), "[#####.....] 234/468  loss 0.4124  2m05s left  312 samples/s  200.0 MiB");
  EXPECT_EQ(progress_bar(job, 25), "234/468  loss 0.4124");
  for (size_t columns = 0; columns < 200; ++columns) EXPECT_LE(progress_bar(job, columns).size(), columns);
}

}  // namespace
}  // namespace traind::trainctl

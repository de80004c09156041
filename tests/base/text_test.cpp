#include "base/text.h"

#include <gtest/gtest.h>

#include <vector>

#include "base/error.h"

namespace traind {
namespace {

TEST(Bytes, ParsesBinaryAndDecimalUnits) {
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("8GiB"), int64_t{8} << 30);
  EXPECT_EQ(parse_bytes("1.5 gb"), 1'500'000'000);
}

TEST(Bytes, RefusesWhatIsNotASize) {
  for (const char* text : {"", "GiB", "-1", "nan", "inf", "8G", "1e30"}) EXPECT_THROW(parse_bytes(text), Error) << text;
}

TEST(Bytes, FormatsInTheLargestUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(3 << 19), "1.5 MiB");
}

TEST(Nearest, FindsTheIntendedWord) {
  const std::vector<std::string> known{"batch", "epochs", "optimizer"};
  EXPECT_EQ(nearest("optimiser", known), "optimizer");
  EXPECT_EQ(nearest("epoch", known), "epochs");
  EXPECT_EQ(nearest("OPTIMIZER", known), "optimizer");
}

}  // namespace
}  // namespace traind

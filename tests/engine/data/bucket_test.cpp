// What the tests with servers cannot reach: AWS's own addresses, and the sizes of requests.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "engine/data/buckets/buffered_contents.h"
#include "engine/data/buckets/provider.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

TEST(Buckets, AreNamedInTheHostWhereAwsCertificateCoversThem) {
  EXPECT_EQ(s3_bucket_url("", "eu-west-1", "my-sets"), "https://my-sets.s3.eu-west-1.amazonaws.com");
  EXPECT_EQ(s3_bucket_url("", "cn-north-1", "sets"), "https://sets.s3.cn-north-1.amazonaws.com.cn");
  EXPECT_EQ(s3_bucket_url("", "us-east-1", "example.org"), "https://s3.us-east-1.amazonaws.com/example.org");
  EXPECT_EQ(s3_bucket_url("", "us-east-1", "Old_Sets"), "https://s3.us-east-1.amazonaws.com/Old_Sets");
  EXPECT_EQ(s3_bucket_url("http://store:9000", "auto", "sets"), "http://store:9000/sets");
}

struct Counted final : FileContents {
  static std::byte at(int64_t offset) { return static_cast<std::byte>(offset % 251); }

  int64_t size() const override { return 20 << 20; }
  uint64_t version() const override { return 1; }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    EXPECT_LE(offset + std::ssize(into), size());
    reads.push_back(std::ssize(into));
    for (std::byte& byte : into) byte = at(offset++);
  }

  mutable std::vector<int64_t> reads;
};

TEST(Buckets, SmallReadsInOrderFetchEachByteOnceInFewRequests) {
  const auto remote = std::make_shared<Counted>();
  const auto file = buffered(remote);
  std::vector<std::byte> piece(5000);
  for (int64_t offset = 0; offset < file->size(); offset += std::ssize(piece)) {
    file->read_at(offset, std::span(piece).first(std::min(std::ssize(piece), file->size() - offset)));
  }
  EXPECT_EQ(remote->reads.front(), kLeastFetchBytes);
  EXPECT_LE(remote->reads.size(), 8);
  EXPECT_EQ(std::reduce(remote->reads.begin(), remote->reads.end()), file->size());
}

TEST(Buckets, AnyReadsGiveTheObjectsBytesHoweverManyFilesShareTheBuffers) {
  const auto remote = std::make_shared<Counted>();
  std::vector<std::pair<std::shared_ptr<const FileContents>, int64_t>> files(8);
  for (auto& [file, offset] : files) file = buffered(remote);
  Random random({0});
  for (int turn = 0; turn < 400; ++turn) {
    auto& [file, offset] = files[random.below(std::ssize(files))];
    if (random.below(16) == 0 || offset == file->size()) offset = random.below(file->size());
    std::vector<std::byte> bytes(std::min<int64_t>(1 + random.below(1 << random.below(20)), file->size() - offset));
    file->read_at(offset, bytes);
    ASSERT_TRUE(
        std::ranges::all_of(bytes, [next = &offset](std::byte byte) { return byte == Counted::at((*next)++); }));
  }
}

}  // namespace
}  // namespace traind

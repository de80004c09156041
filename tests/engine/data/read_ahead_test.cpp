// The order of a sharded set, and what a loader fetches of a remote one.

#include <gmock/gmock.h>

#include <atomic>
#include <cstring>
#include <numeric>
#include <set>

#include "base/error.h"
#include "engine/data/batch_order.h"
#include "engine/data/held_ranges.h"
#include "engine/data/source.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kHeaderBytes = 1536;

struct Traffic {
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> requests = 0;
  // Requests that a reader made for itself.
  std::atomic<int64_t> late = 0;
  std::atomic<int64_t> held = 0;
  std::atomic<int64_t> most_held = 0;
  std::atomic<bool> is_away = false;
};

// Each aligned 8 bytes of an object hold their own offset.
class Object final : public FileContents {
 public:
  explicit Object(Traffic& traffic) : traffic_(traffic) {}

  int64_t size() const override { return int64_t{1} << 40; }
  uint64_t version() const override { return 1; }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    if (traffic_.is_away) fail(ErrorCode::kUnavailable, "the store is away");
    traffic_.bytes += std::ssize(into);
    ++traffic_.requests;
    if (into.size() == sizeof offset) ++traffic_.late;
    for (size_t done = 0; done < into.size(); done += sizeof offset, offset += sizeof offset) {
      std::memcpy(&into[done], &offset, sizeof offset);
    }
  }

 private:
  Traffic& traffic_;
};

class Bucket final : public Source {
 public:
  Bucket(Traffic& traffic, bool is_remote) : traffic_(traffic), is_remote_(is_remote) {}

  bool is_remote(const fs::path& /*path*/) const override { return is_remote_; }
  File open(const fs::path& path) const override { return ranges_->over({std::make_shared<Object>(traffic_), path}); }
  std::shared_ptr<const void> prefetch(const fs::path& path, int64_t offset, int64_t bytes) const override {
    const std::shared_ptr<const void> held = ranges_->hold(open(path), offset, bytes);
    const int64_t now = traffic_.held += bytes;
    for (int64_t most = traffic_.most_held; most < now && !traffic_.most_held.compare_exchange_weak(most, now);) {
    }
    return {held.get(), [this, held, bytes](const void* /*pointer*/) { traffic_.held -= bytes; }};
  }

  std::shared_ptr<const Source> share() const override { return nullptr; }
  bool is_folder(const fs::path& /*path*/) const override { return false; }
  std::unique_ptr<Folder> open_folder(const fs::path& /*path*/) const override { return nullptr; }
  void visit(const fs::path& /*folder*/, const std::function<void(Entry)>& /*take*/) const override {}
  Absence why_absent(const fs::path& /*file*/, const fs::path& /*set*/) const override { return Absence::kDeleted; }

 private:
  Traffic& traffic_;
  bool is_remote_;
  std::shared_ptr<HeldRanges> ranges_ = std::make_shared<HeldRanges>();
};

// A sample's image is its index, if its first stored bytes are the right ones.
class Shards final : public Dataset {
 public:
  Shards(const Source& source, int64_t samples, int64_t per_file, const std::function<int64_t(int64_t)>& words_of)
      : source_(source) {
    info_ = {.samples = samples, .schema = labelled_image({DType::kF32, {1, 1, 1}}), .outputs = 2};
    info_.is_sharded = per_file > 1;
    for (int64_t index = 0; index < samples; ++index) {
      const int64_t offset = index % per_file == 0 ? 0 : ranges_.back().offset + ranges_.back().bytes + kHeaderBytes;
      ranges_.push_back({index / per_file, offset, 8 * words_of(index)});
    }
  }

  int64_t stored_bytes() const {
    return std::accumulate(ranges_.begin(), ranges_.end(), int64_t{0},
                           [](int64_t sum, const StoredRange& range) { return sum + range.bytes + kHeaderBytes; });
  }

  const Source* source() const override { return &source_; }
  StoredRange range_of(int64_t index) const override { return ranges_[index]; }
  fs::path path_of_file(int64_t file) const override { return std::to_string(file); }
  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override {
    return std::make_unique<Reader>(*this);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  struct Reader final : SampleReader {
    explicit Reader(const Shards& set) : set(set) {}
    std::optional<SkippedFile> read(int64_t index, Random& /*random*/, const Sample& sample) override {
      const StoredRange range = set.range_of(index);
      int64_t word = -1;
      set.source_.open(set.path_of_file(range.file)).read_at(range.offset, std::as_writable_bytes(std::span(&word, 1)));
      sample.view<float>(fields::kImage)[0] = word == range.offset ? static_cast<float>(index) : -1;
      store_label(static_cast<int32_t>(index % 2), sample);
      return std::nullopt;
    }
    const Shards& set;
  };

  const Source& source_;
  std::vector<StoredRange> ranges_;
};

int64_t usual_words(int64_t index) { return 100 + Random({static_cast<uint64_t>(index)}).below(300); }

LoaderOptions training(int64_t batch) {
  return {
      .transform = {.height = 1, .width = 1, .channels = 1}, .batch = batch, .shuffle = true, .seed = 3, .threads = 2};
}

std::vector<std::byte> images_of(const Subset& samples, LoaderOptions options, int64_t batches) {
  options.batches = batches;
  Loader loader(samples, options);
  std::vector<std::byte> images;
  for (int64_t batch = 0; batch < batches; ++batch) {
    const Batch::Tensor& next = loader.next().tensors.at(fields::kImage);
    images.insert(images.end(), next.begin(), next.end());
  }
  return images;
}

TEST(EpochOrder, TakesEachPositionOnceAndKeepsARunTogetherInOnePlace) {
  Random random({1});
  for (int trial = 0; trial < 60; ++trial) {
    const EpochOrder::Options options{1 + random.below(trial < 20 ? 600 : 9000), true, 1 + random.below(32),
                                      1 + random.below(200)};
    const EpochOrder order(options);
    std::vector<int> taken(options.size);
    std::map<int64_t, int64_t> first_turns;
    for (int64_t turn = 0; turn < options.size; ++turn) {
      const auto [position, run] = order.at(turn, trial);
      ++taken.at(position);
      const int64_t first = first_turns.try_emplace(run, turn).first->second;
      ASSERT_EQ(first % options.batch, turn % options.batch) << trial;
      ASSERT_LT(turn - first, order.run_length() * order.lanes()) << trial;
    }
    ASSERT_EQ(std::ranges::count(taken, 1), options.size) << trial;
  }
}

// Independent draws give a class's count in a batch a variance of batch / 4.
TEST(EpochOrder, MixesClassesThatAreSortedOrTakeTurnsAsWellAsAFullShuffle) {
  constexpr int64_t kSize = 32768;
  constexpr int64_t kBatch = 32;
  const EpochOrder order({kSize, true, 32, kBatch});
  for (const int64_t period : {kSize / 2, int64_t{1}}) {
    double squares = 0;
    constexpr int kEpochs = 4;
    for (int64_t start = 0; start < kEpochs * kSize; start += kBatch) {
      int64_t excess = -kBatch / 2;
      for (int64_t turn = start; turn < start + kBatch; ++turn) {
        excess += order.at(turn % kSize, turn / kSize).position / period % 2;
      }
      squares += static_cast<double>(excess * excess);
    }
    EXPECT_NEAR(squares * kBatch / (kEpochs * kSize), kBatch / 4.0, 1.0) << period;
  }
}

class Fetching : public testing::Test {
 protected:
  Traffic traffic_;
  Traffic unused_;
  Bucket remote_{traffic_, true};
  Bucket local_{unused_, false};
  std::shared_ptr<Shards> set_ = std::make_shared<Shards>(remote_, 4096, 300, usual_words);
};

TEST_F(Fetching, AnEpochFetchesEachByteOnceInRunsAndInTime) {
  const LoaderOptions options = training(16);
  const auto images = images_of(Subset(set_), options, 256);
  EXPECT_EQ(images, images_of(Subset(std::make_shared<Shards>(local_, 4096, 300, usual_words)), options, 256));
  EXPECT_LE(traffic_.bytes, set_->stored_bytes());
  EXPECT_LT(traffic_.requests, 4096 / 4);
  EXPECT_EQ(traffic_.late, 0);
  EXPECT_EQ(traffic_.held, 0);
}

TEST_F(Fetching, RanksAndAHeldOutPartShareOneCopyOfTheBytes) {
  std::array<std::vector<int32_t>, 2> parts;
  for (int32_t index = 0; index < 4096; ++index) parts[index % 8 == 3 ? 1 : 0].push_back(index);
  for (int rank = 0; rank < 4; ++rank) {
    LoaderOptions options = training(8);
    options.rank = rank;
    options.ranks = 4;
    images_of(Subset(set_, parts[0]), options, 3584 / 32);
    options.training = options.shuffle = false;
    images_of(Subset(set_, parts[1]), options, 512 / 32);
  }
  EXPECT_LE(traffic_.bytes, set_->stored_bytes());
  EXPECT_EQ(traffic_.late, 0);
}

TEST_F(Fetching, AnyLoaderGivesTheLocalBatchesFromAnyStartWithinItsBytes) {
  Random random({2});
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t size = 50 + random.below(3000);
    const int64_t per_file = trial % 4 == 0 ? 1 : 1 + random.below(500);
    // A few samples are larger than all the room there is.
    const auto words = [&](int64_t index) { return trial % 5 == 0 && index % 600 == 1 ? 1 << 18 : usual_words(index); };
    LoaderOptions options = training(2 + random.below(12));
    options.ranks = 1 + static_cast<int>(random.below(3));
    options.rank = static_cast<int>(random.below(options.ranks));
    options.shuffle = trial % 7 > 0;
    options.first_batch = random.below(1000);
    if (trial % 2 == 1) options.mixing = {.mixup = 1, .batches = 1 + random.below(5), .classes = 2};
    const Subset remote(std::make_shared<Shards>(remote_, size, per_file, words));
    const Subset local(std::make_shared<Shards>(local_, size, per_file, words));
    traffic_.most_held = traffic_.late = 0;
    ASSERT_EQ(images_of(remote, options, 60), images_of(local, options, 60)) << trial;
    EXPECT_LE(traffic_.most_held, BatchOrder(remote, options).read_ahead_size().bytes) << trial;
    EXPECT_TRUE(trial % 5 == 0 || traffic_.late == 0) << trial << ": " << traffic_.late;
  }
}

TEST_F(Fetching, ThePlanStopsGrowingWithTheSet) {
  const auto bytes_for = [&](int64_t samples) {
    return Loader::bytes(Subset(std::make_shared<Shards>(remote_, samples, 1000, [](int64_t) { return 14000; })),
                         training(16));
  };
  EXPECT_NEAR(bytes_for(400000), bytes_for(20000), 1 << 20);
}

TEST_F(Fetching, AStoreThatIsAwayIsNoDamagedSample) {
  traffic_.is_away = true;
  Loader loader(Subset(set_), training(16));
  EXPECT_THAT([&] { loader.next(); }, testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::kUnavailable)));
}

}  // namespace
}  // namespace traind

#include <fcntl.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <list>
#include <thread>

#include "base/cache_counts.h"
#include "base/cache_entries.h"
#include "base/cache_usage.h"
#include "base/error.h"
#include "base/scratch_folder.h"
#include "engine/data/buckets/checksum.h"
#include "engine/data/cache_entry.h"
#include "engine/data/object_cache.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Admission = CacheHold::Admission;
using Range = std::pair<int64_t, int64_t>;

class Remote final : public FileContents {
 public:
  Remote(int64_t bytes, uint64_t seed) : words_(bytes / 8 + 1), bytes_(bytes) {
    Random random({seed});
    for (uint64_t& word : words_) word = random.next();
  }

  int64_t size() const override { return bytes_; }
  uint64_t version() const override { return 1; }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    if (is_away) fail(ErrorCode::kUnavailable, "away");
    if (is_wrong) throw ChecksumMismatch(ErrorCode::kDataLoss, "wrong");
    std::memcpy(into.data(), text().data() + offset, into.size());
    fetched += std::ssize(into);
  }
  std::string_view text() const { return {reinterpret_cast<const char*>(words_.data()), static_cast<size_t>(bytes_)}; }

  mutable std::atomic<int64_t> fetched = 0;
  bool is_away = false;
  bool is_wrong = false;

 private:
  std::vector<uint64_t> words_;
  int64_t bytes_;
};

class Cache : public testing::Test {
 protected:
  std::shared_ptr<ObjectCache> job() const { return std::make_shared<ObjectCache>(cache); }

  static void expect_range(const FileContents& file, const Remote& remote, Range range) {
    std::string text(range.second, '\0');
    file.read_at(range.first, std::as_writable_bytes(std::span(text)));
    EXPECT_TRUE(text == remote.text().substr(range.first, range.second)) << range.first << " " << range.second;
  }

  // Reads all of it in shuffled ranges of these sizes, and gives the bytes that were fetched.
  static int64_t epoch(const FileContents& file, const Remote& remote, Range sizes, uint64_t seed, int threads = 1) {
    Random random({seed});
    std::vector<Range> ranges;
    for (int64_t offset = 0; offset < remote.size(); offset += ranges.back().second) {
      ranges.emplace_back(offset, std::min(sizes.first + random.below(sizes.second), remote.size() - offset));
    }
    for (size_t index = 1; index < ranges.size(); ++index) std::swap(ranges[index], ranges[random.below(index + 1)]);
    const int64_t before = remote.fetched;
    std::list<std::jthread> readers;
    for (int thread = 0; thread < threads; ++thread) {
      readers.emplace_back([&, thread] {
        for (size_t index = thread; index < ranges.size(); index += threads) expect_range(file, remote, ranges[index]);
      });
    }
    readers.clear();
    return remote.fetched - before;
  }

  static std::string name(int64_t number, const char* extension = "pixels") {
    return cache_entry_name(std::to_string(number), extension);
  }
  Admission use(int64_t number, int64_t bytes = kBlock) const {
    return CacheHold(cache, CacheKind::kPhotos).allocate(name(number), bytes);
  }
  bool has(int64_t number) const { return fs::exists(cache.photos() / name(number)); }

  // As du counts, without the cache's own arithmetic.
  int64_t blocks_of_entries() const {
    int64_t bytes = 0;
    for (const CacheKind kind : kCacheKinds) {
      std::error_code error;
      for (const fs::directory_entry& entry : fs::directory_iterator(cache.root / name_of(kind), error)) {
        struct stat status{};
        if (::stat(entry.path().c_str(), &status) == 0) bytes += std::max(status.st_size, status.st_blocks * 512);
      }
    }
    return bytes;
  }

  static constexpr int64_t kBlock = 4096;
  const int64_t entry_bytes = disk_bytes(kBlock);
  const ScratchFolder scratch{"cache-test"};
  DataCache cache{scratch.path() / "cache", 64 << 20};
};

TEST_F(Cache, AnEpochFetchesWhatItAsksForAndTheNextOneNothing) {
  for (const int threads : {1, 8}) {
    const auto remote = std::make_shared<Remote>(5'000'123, threads);
    const std::string identity = std::to_string(threads);
    EXPECT_EQ(epoch(*job()->over(identity, remote), *remote, {50'000, 200'000}, 1, threads), remote->size());
    EXPECT_EQ(epoch(*job()->over(identity, remote), *remote, {1, 300'000}, 2, threads), 0);
  }
}

TEST_F(Cache, SmallReadsFetchEachByteOnce) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const auto remote = std::make_shared<Remote>(1 + Random({seed}).below(seed % 2 == 0 ? 100'000 : 3000), seed);
    const auto file = job()->over(std::to_string(seed), remote);
    EXPECT_EQ(epoch(*file, *remote, {1, 200 << (seed % 8)}, seed), remote->size());
    EXPECT_EQ(epoch(*file, *remote, {1, 20'000}, seed + 1), 0);
  }
}

TEST_F(Cache, WhatDoesNotFitIsReadThroughExactlyAndEvictsNothingThatIsHeld) {
  cache.limit_bytes = 250'000;
  const auto objects = job();
  std::vector<std::shared_ptr<Remote>> remotes(10);
  for (size_t index = 0; index < remotes.size(); ++index) remotes[index] = std::make_shared<Remote>(100'000, index);
  take_cache_counts();
  for (const int64_t expected : {1'000'000, 800'000, 800'000}) {
    int64_t fetched = 0;
    for (size_t index = 0; index < remotes.size(); ++index) {
      fetched += epoch(*objects->over(std::to_string(index), remotes[index]), *remotes[index], {1, 5000}, index);
    }
    EXPECT_EQ(fetched, expected);
    EXPECT_EQ(take_cache_counts().fetched_bytes, expected);
    EXPECT_LE(blocks_of_entries(), cache.limit_bytes);
  }
  for (const DataCache& none : {DataCache{}, DataCache{scratch.path() / "off", 0}, DataCache{"/dev/null/x", 1 << 30}}) {
    cache = none;
    EXPECT_EQ(epoch(*job()->over("a", remotes[0]), *remotes[0], {1, 5000}, 0), 100'000);
    EXPECT_FALSE(fs::exists(cache.root));
  }
}

TEST_F(Cache, ACopyServesOnlyItsOwnObjectAndPassesErrorsOn) {
  const auto first = std::make_shared<Remote>(40'000, 1);
  const auto second = std::make_shared<Remote>(40'000, 2);
  epoch(*job()->over("etag 1", first), *first, {40'000, 1}, 0);
  const fs::path copy = fs::directory_iterator(cache.root / "objects")->path();
  second->is_away = true;
  EXPECT_THROW(expect_range(*job()->over("etag 2", second), *second, {0, 10}), Error);
  second->is_away = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache.root / "objects")) {
    if (entry.path() != copy) fs::copy_file(copy, entry, fs::copy_options::overwrite_existing);
  }
  EXPECT_EQ(epoch(*job()->over("etag 2", second), *second, {1, 9000}, 0), 40'000);
  EXPECT_EQ(fs::status(copy).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Cache, NothingIsKeptOfAnObjectThatFailsItsStoresChecksum) {
  const auto remote = std::make_shared<Remote>(40'000, 1);
  const auto file = job()->over("a", remote);
  expect_range(*file, *remote, {0, 30'000});
  remote->is_wrong = true;
  EXPECT_THROW(expect_range(*file, *remote, {30'000, 10'000}), ChecksumMismatch);
  remote->is_wrong = false;
  EXPECT_EQ(epoch(*file, *remote, {1, 9000}, 0), 40'000);
}

TEST_F(Cache, DamageToACopyNeverGivesWrongBytesAndIsMended) {
  const auto remote = std::make_shared<Remote>(300'000, 1);
  const auto file = job()->over("a", remote);
  epoch(*file, *remote, {1, 50'000}, 0);
  const fs::path copy = fs::directory_iterator(cache.root / "objects")->path();
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Random random({seed});
    File damaged = File::open(copy, O_RDWR);
    std::string bytes = damaged.read_all();
    const int64_t page = random.below(std::ssize(bytes) / kBlock - 4) * kBlock;
    if (seed % 6 == 0) bytes[page + 5] ^= 1;
    if (seed % 6 == 1) bytes.replace(page, kBlock, kBlock, '\0');
    if (seed % 6 == 2) bytes = bytes.substr(4 * kBlock) + bytes.substr(0, 4 * kBlock);
    damaged.write_at(0, std::as_bytes(std::span(bytes)));
    if (seed % 6 == 3) fs::resize_file(copy, page);
    if (seed % 6 == 4) fs::remove_all(cache.root);
    if (seed % 6 == 5) cache.free_disk();
    EXPECT_GT(epoch(*file, *remote, {1, 50'000}, seed), 0);
    EXPECT_EQ(epoch(*file, *remote, {1, 50'000}, seed + 100), 0);
  }
}

TEST_F(Cache, WritesThatFailCostOnlyTheCopy) {
  const auto remote = std::make_shared<Remote>(300'000, 1);
  const auto file = job()->over("a", remote);
  expect_range(*file, *remote, {0, 1});
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit lowered{kBlock, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &lowered);
  const int64_t fetched = epoch(*file, *remote, {1, 2000}, 0);
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_LT(fetched, remote->size() + (16 << 10));
}

TEST_F(Cache, TheLeastRecentlyUsedGoesFirstAndNeverWhatIsHeld) {
  cache.limit_bytes = 4 * entry_bytes;
  CacheHold running(cache, CacheKind::kPhotos);
  ASSERT_EQ(running.allocate(name(0), kBlock), Admission::kAdmitted);
  for (const int number : {1, 2, 3, 1, 4, 5}) EXPECT_EQ(use(number), Admission::kAdmitted);
  EXPECT_TRUE(has(0) && has(1) && !has(2) && !has(3) && has(4) && has(5));
  EXPECT_EQ(use(6, 4 * kBlock), Admission::kCrowdedOut);
  EXPECT_EQ(use(6, 5 * kBlock), Admission::kOverLimit);
  EXPECT_EQ(measure_cache(cache)[CacheKind::kPhotos].entries, 4);
  EXPECT_EQ(measure_cache(cache)[CacheKind::kPhotos].held_bytes, entry_bytes);
  EXPECT_EQ(clear_cache(cache, kCacheKinds).entries, 3);
  EXPECT_TRUE(has(0));
  EXPECT_EQ(counted_cache_bytes(cache)[CacheKind::kPhotos], entry_bytes);
}

TEST_F(Cache, IndexesGoLastAndObjectsLeaveThemRoom) {
  cache.limit_bytes = 64 * entry_bytes;
  EXPECT_TRUE(CacheHold(cache, CacheKind::kIndexes).store(name(0, "index"), "old"));
  use(1);
  {
    CacheHold objects(cache, CacheKind::kObjects);
    int admitted = 0;
    while (objects.allocate(name(admitted, "object"), kBlock) == Admission::kAdmitted) ++admitted;
    EXPECT_EQ(admitted, 62);
    EXPECT_FALSE(has(1));
    CacheHold indexes(cache, CacheKind::kIndexes);
    EXPECT_TRUE(indexes.store(name(1, "index"), "wrong"));
    EXPECT_TRUE(indexes.store(name(1, "index"), "new"));
    EXPECT_EQ(indexes.find(name(0, "index"))->read_all(), "old");
    EXPECT_EQ(indexes.find(name(1, "index"))->read_all(), "new");
    EXPECT_FALSE(indexes.store(name(2, "index"), "no room"));
  }
  EXPECT_EQ(use(2, 60 * kBlock), Admission::kAdmitted);
  EXPECT_EQ(measure_cache(cache)[CacheKind::kIndexes].entries, 2);
}

TEST_F(Cache, OtherFilesAreNeitherCountedNorRemoved) {
  use(1);
  const std::vector<fs::path> others{cache.photos() / "holiday.jpg", cache.photos() / name(2, "jpg"),
                                     cache.photos() / "abc.pixels", cache.root / "uploads" / name(3, "object"),
                                     cache.root / name(4)};
  fs::create_directory(cache.root / "uploads");
  for (const fs::path& path : others) std::ofstream(path) << "mine";
  fs::create_symlink(others[0], cache.photos() / name(5));
  EXPECT_EQ(measure_cache(cache)[CacheKind::kPhotos].entries, 1);
  EXPECT_EQ(use(5), Admission::kUnavailable);
  cache.limit_bytes = 0;
  cache.trim();
  cache.free_disk();
  clear_cache(cache, kCacheKinds);
  for (const fs::path& path : others) EXPECT_EQ(File::open(path, O_RDONLY).read_all(), "mine");
}

TEST_F(Cache, AKilledProcessHoldsNothingAndItsUnfinishedFileCounts) {
  cache.limit_bytes = 10 * entry_bytes;
  const auto die_writing = [&] {
    CacheHold hold(cache, CacheKind::kVolumes);
    hold.fill(name(0, "image"), 10 * kBlock, [](File& /*file*/) { std::raise(SIGKILL); });
  };
  EXPECT_EXIT(die_writing(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(measure_cache(cache)[CacheKind::kVolumes].bytes, disk_bytes(10 * kBlock));
  EXPECT_EQ(use(1), Admission::kAdmitted);
  EXPECT_EQ(measure_cache(cache)[CacheKind::kVolumes].entries, 0);
}

TEST_F(Cache, VolumesTakeTheRoomOfTheirOwnJobsObjectsBeforeTheyExceedTheLimit) {
  cache.limit_bytes = 4 * entry_bytes;
  CacheHold objects(cache, CacheKind::kObjects);
  for (int number = 0; number < 3; ++number) objects.allocate(name(number, "object"), kBlock);
  CacheHold volumes(cache, CacheKind::kVolumes);
  for (int number = 1; number <= 5; ++number) {
    volumes.fill(name(number, "image"), kBlock, [](File& file) { file.write(std::as_bytes(std::span("x"))); });
    EXPECT_EQ(measure_cache(cache)[CacheKind::kObjects].entries, std::max(4 - number, 0));
    EXPECT_EQ(measure_cache(cache)[CacheKind::kVolumes].entries, number);
  }
}

TEST_F(Cache, JobsThatFillItAtOnceKeepItWithinTheLimit) {
  cache.limit_bytes = 300'000;
  std::list<std::jthread> jobs;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    jobs.emplace_back([this, seed] {
      Random random({seed});
      for (int attempt = 0; attempt < 10; ++attempt) {
        const auto objects = job();
        for (int read = 0; read < 4; ++read) {
          const int64_t number = random.below(30);
          const auto remote = std::make_shared<Remote>(2000 * (number + 1), number);
          expect_range(*objects->over(std::to_string(number), remote), *remote, {0, remote->size()});
          // No entry comes or goes while the ledger is locked.
          const File ledger = File::open(cache.root / ".ledger", O_RDWR);
          struct flock all{.l_type = F_WRLCK};
          ::fcntl(ledger.descriptor(), F_OFD_SETLKW, &all);
          EXPECT_LE(blocks_of_entries(), cache.limit_bytes);
          EXPECT_LE(blocks_of_entries(), counted_cache_bytes(cache)[CacheKind::kObjects]);
        }
      }
    });
  }
}

TEST_F(Cache, ThousandsOfEntriesAreHeldAndEvictedInOrder) {
  constexpr int kEach = 2100;
  cache.limit_bytes = 3 * kEach * disk_bytes(0);
  fs::create_directories(cache.photos());
  for (int number = 0; number < 3 * kEach; ++number) std::ofstream(cache.photos() / name(number)).close();
  const auto count = [&](int first, const auto& test) {
    int passed = 0;
    for (int number = first; number < first + kEach; ++number) passed += test(number) ? 1 : 0;
    return passed;
  };
  CacheHold running(cache, CacheKind::kPhotos);
  count(0, [&](int number) { return running.keep(name(number)); });
  {
    CacheHold ended(cache, CacheKind::kPhotos);
    count(kEach, [&](int number) { return ended.keep(name(number)); });
  }
  ASSERT_EQ(use(-1, 1000 * disk_bytes(0)), Admission::kAdmitted);
  const auto is_kept = [&](int number) { return has(number); };
  EXPECT_EQ(count(0, is_kept), kEach);
  EXPECT_EQ(count(kEach, is_kept), kEach);
  // A thirty-second of the limit may be freed ahead.
  EXPECT_NEAR(count(2 * kEach, is_kept), kEach - 1120, 120);
}

TEST_F(Cache, TheDefaultLimitDoesNotShrinkAsTheCacheFills) {
  // The file is sparse, and larger than what others write to the disk meanwhile.
  constexpr int64_t kBytes = int64_t{1} << 40;
  const int64_t before = default_cache_limit(cache.root);
  fs::create_directories(cache.photos());
  std::ofstream(cache.photos() / name(0)).close();
  fs::resize_file(cache.photos() / name(0), kBytes);
  EXPECT_NEAR(default_cache_limit(cache.root) - before, kBytes / 4.0, kBytes / 100.0);
}

}  // namespace
}  // namespace traind

#include <sys/resource.h>

#include <csignal>
#include <list>

#include "base/cache_entries.h"
#include "tests/engine/data/fixture.h"
#include "tests/engine/data/jpeg_files.h"

namespace traind {
namespace {

const Transform kRandomCrop{
    .height = 10, .width = 13, .channels = 3, .crop_scale = {{0.05, 1}}, .flip = 0.5, .brightness = 0.1};
const Transform kCentreCrop{.height = 10, .width = 13, .channels = 3, .crop_pct = 0.8, .flip = 0.5, .brightness = 0.1};

class CachedPhotos : public Data {
 protected:
  void add_jpegs(int count, const char* folder = "a") {
    for (int index = 0; index < count; ++index) {
      write_file(root / folder / fmt::format("{}.jpg", index),
                 jpeg_file(40, 36, {.noise = 0.2, .seed = static_cast<uint64_t>(index)}));
    }
  }

  LoaderOptions options_for(const Subset& samples, const Transform& transform) const {
    return {.transform = transform, .batch = samples.size(), .shuffle = true, .threads = 2, .cache = cache};
  }

  // Expects the batches of a loader without a cache. The status also counts what the loader has read ahead.
  static CacheStatus expect_same_batches(const Subset& samples, LoaderOptions options, int epochs) {
    Loader cached(samples, options);
    options.cache = {};
    Loader plain(samples, options);
    for (int epoch = 0; epoch < epochs; ++epoch) {
      const Batch& batch = cached.next();
      const Batch& expected = plain.next();
      EXPECT_TRUE(batch.tensors == expected.tensors) << "epoch " << epoch;
      EXPECT_EQ(batch.skipped.size(), expected.skipped.size());
    }
    return cached.cache_status();
  }

  // As a new job would.
  CacheStatus run(const Transform& transform, int epochs = 2) {
    const Subset samples(open_image_folder(roots, root));
    return expect_same_batches(samples, options_for(samples, transform), epochs);
  }

  std::vector<fs::path> copies() const {
    std::vector<fs::path> paths;
    for (const fs::directory_entry& entry : fs::directory_iterator(cache.photos())) {
      if (entry.path().extension() == ".pixels") paths.push_back(entry);
    }
    return paths;
  }

  DataCache cache{scratch.path / "cache", 1 << 30};
};

TEST_F(CachedPhotos, EveryKindOfJpegKeepsItsBitsAtEveryScale) {
  for (uint64_t seed = 0; seed < 48; ++seed) {
    Random random({seed});
    const JpegOptions options{.across = std::array{1, 2, 2, 1, 4, 2}[seed % 6],
                              .down = std::array{1, 1, 2, 2, 1, 2}[seed % 6],
                              .noise = 0.1,
                              .progressive = seed / 6 % 4 == 3,
                              .grey = seed % 12 == 5,
                              .seed = seed};
    const int most = seed % 5 == 0 ? 30 : 300;
    const int width = 1 + random.below(most);
    write_file(root / fmt::format("a/{}.jpg", seed),
               with_orientation(jpeg_file(width, 1 + random.below(most), options), 1 + random.below(8)));
  }
  Transform grey = kCentreCrop;
  grey.channels = 1;
  Transform squashed = kRandomCrop;
  squashed.crop_mode = CropMode::kSquash;
  squashed.interpolation = Interpolation::kBicubic;
  for (const Transform& transform : {kRandomCrop, kCentreCrop, grey, squashed}) {
    const CacheStatus status = run(transform, 30);
    EXPECT_GT(status.hits, 3 * status.misses);
  }
}

TEST_F(CachedPhotos, EveryFormatKeepsItsBits) {
  const char* shared = std::getenv("TRAIND_SHARED");
  const fs::path formats = fs::path(shared == nullptr ? "" : shared) / "data/formats";
  if (!fs::exists(formats)) GTEST_SKIP() << "needs data/formats in $TRAIND_SHARED";
  fs::create_directory(root / "a");
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(formats)) {
    if (!entry.is_regular_file() || !is_image(File::open(entry, O_RDONLY))) continue;
    fs::copy(entry, root / "a" / entry.path().filename(), fs::copy_options::skip_existing);
  }
  for (Transform transform : {kRandomCrop, kCentreCrop}) {
    for (const Decoding& decoding : {Decoding{}, Decoding{0, PixelRange{100, 9000}}, Decoding{std::nullopt}}) {
      transform.decoding = decoding;
      EXPECT_GT(run(transform, 4).hits, 200);
    }
  }
}

TEST_F(CachedPhotos, AnotherJobOrAResumedOneDecodesNothing) {
  add_jpegs(6);
  for (const Transform& transform : {kRandomCrop, kCentreCrop}) {
    EXPECT_GE(run(transform).misses, 6);
    const Subset samples(open_image_folder(roots, root), {0, 2, 3, 5});
    LoaderOptions options = options_for(samples, transform);
    options.first_epoch = 7;
    EXPECT_EQ(expect_same_batches(samples, options, 3).misses, 0);
  }
  ASSERT_EQ(copies().size(), 2);
  EXPECT_EQ(fs::status(copies()[0]).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(cache.photos()).permissions(), fs::perms::owner_all);
}

TEST_F(CachedPhotos, AFewHeldOutPhotosTakeOnlyTheirOwnRoom) {
  add_jpegs(8);
  const int64_t whole = run(kCentreCrop).bytes;
  const Subset samples(open_image_folder(roots, root), {1, 6});
  const CacheStatus status = expect_same_batches(samples, options_for(samples, kCentreCrop), 4);
  EXPECT_EQ(status.bytes, whole / 4);
  EXPECT_GT(status.hits, 0);
}

TEST_F(CachedPhotos, AnEditedPhotoIsNeverServedStale) {
  write_photos(root / "a", 4);
  const fs::path path = root / "a/002.png";
  for (const Transform& transform : {kRandomCrop, kCentreCrop}) {
    run(transform);
    const auto [size, time] = std::pair(fs::file_size(path), fs::last_write_time(path));
    write_file(path, png_file(16, 16, noise(16 * 16 * 3, transform.crop_scale ? 100 : 101)));
    fs::last_write_time(path, time);
    ASSERT_EQ(fs::file_size(path), size);
    EXPECT_GT(run(transform).misses, 0);
  }

  const Subset samples(open_image_folder(roots, root));
  Loader loader(samples, options_for(samples, kRandomCrop));
  loader.next();
  write_file(scratch.path / "edited", png_file(16, 16, noise(16 * 16 * 3, 102)));
  fs::rename(scratch.path / "edited", path);
  EXPECT_THAT(error_of([&] {
                for (int epoch = 0; epoch < 4; ++epoch) loader.next();
              }),
              HasSubstr("\"a/002.png\" was edited"));
}

TEST_F(CachedPhotos, ADamagedPhotoIsSkippedOrReadAsItIsWithoutACache) {
  add_jpegs(6);
  write_photos(root / "a", 2);
  truncate_photo(root / "a/000.png");
  truncate_photo(root / "a/1.jpg");
  std::string irregular = jpeg_file(40, 90, {.noise = 0.2, .restart_interval = 3});
  write_file(root / "a/2.jpg", irregular.replace(irregular.find("\xff\xd3"), 2, "\xff\xd4"));
  for (const Transform& transform : {kRandomCrop, kCentreCrop}) EXPECT_GT(run(transform, 10).hits, 0);
}

TEST_F(CachedPhotos, ATornCopyIsMended) {
  add_jpegs(6);
  for (const Transform& transform : {kRandomCrop, kCentreCrop}) {
    fs::remove_all(cache.root);
    run(transform);
    const fs::path copy = copies().at(0);
    for (uint64_t seed = 0; seed < 4; ++seed) {
      Random random({seed});
      std::string bytes = File::open(copy, O_RDONLY).read_all();
      for (size_t at = random.below(100); at < bytes.size(); at += 1 + random.below(300)) bytes[at] ^= 1;
      write_file(copy, bytes.substr(0, seed == 0 ? bytes.size() / 2 : bytes.size()));
      EXPECT_GE(run(transform).misses, 6);
      EXPECT_EQ(run(transform).misses, 0);
    }
  }
}

TEST_F(CachedPhotos, AWriteThatFailsOnlyEndsTheFilling) {
  add_jpegs(6);
  for (const Transform& transform : {kRandomCrop, kCentreCrop}) {
    fs::remove_all(cache.root);
    const int64_t bytes = run(transform).bytes;
    write_file(copies().at(0), std::string(bytes, '\0'));
    rlimit limit{};
    ::getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit lowered{static_cast<rlim_t>(bytes / 2 + 100), limit.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    ::setrlimit(RLIMIT_FSIZE, &lowered);
    const CacheStatus status = run(transform, 4);
    ::setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, handler);
    EXPECT_EQ(status.state, CacheStatus::kDiskFull);
  }
}

TEST_F(CachedPhotos, ALoaderGoesOnWhenItsCopyIsDroppedOrCannotBeMade) {
  add_jpegs(6);
  const Subset samples(open_image_folder(roots, root));
  LoaderOptions options = options_for(samples, kRandomCrop);
  Loader cached(samples, options);
  options.cache = {};
  Loader plain(samples, options);
  for (int epoch = 0; epoch < 8; ++epoch) {
    if (epoch == 3) cache.free_disk();
    EXPECT_TRUE(cached.next().tensors == plain.next().tensors);
  }
  EXPECT_EQ(cached.cache_status().state, CacheStatus::kUnavailable);
  EXPECT_TRUE(copies().empty());

  cache.root = root / "a/0.jpg";
  EXPECT_EQ(run(kRandomCrop).state, CacheStatus::kUnavailable);
}

TEST_F(CachedPhotos, JobsAndRanksFillOneCopyTogether) {
  add_jpegs(12);
  const Subset samples(open_image_folder(roots, root));
  std::list<std::jthread> jobs;
  for (int job = 0; job < 4; ++job) {
    LoaderOptions options = options_for(samples, kRandomCrop);
    options.batch /= 2;
    options.ranks = 2;
    options.rank = job % 2;
    options.seed = job / 2;
    jobs.emplace_back([&samples, options] { expect_same_batches(samples, options, 5); });
  }
  jobs.clear();
  EXPECT_EQ(copies().size(), 1);
  EXPECT_EQ(run(kRandomCrop).misses, 0);
}

TEST_F(CachedPhotos, TheLimitHoldsAndTheLeastRecentlyUsedCopyGoesFirst) {
  add_jpegs(4);
  const auto cropped = [](double share) {
    return Transform{.height = 8, .width = 8, .channels = 3, .crop_pct = share};
  };
  cache.limit_bytes = 0;
  const CacheStatus refused = run(cropped(1));
  EXPECT_EQ(refused.state, CacheStatus::kOverLimit);
  EXPECT_FALSE(fs::exists(cache.root));

  cache.limit_bytes = 2 * disk_bytes(refused.bytes);
  for (const double share : {0.5, 0.6, 0.5, 0.7}) EXPECT_EQ(run(cropped(share)).state, CacheStatus::kInUse);
  EXPECT_EQ(copies().size(), 2);
  EXPECT_EQ(run(cropped(0.5)).misses, 0);
  EXPECT_EQ(run(cropped(0.7)).misses, 0);

  const Subset samples(open_image_folder(roots, root));
  std::optional<Loader> running(std::in_place, samples, options_for(samples, cropped(0.5)));
  cache.limit_bytes = 2 * disk_bytes(refused.bytes) - 1;
  EXPECT_EQ(run(cropped(0.6)).state, CacheStatus::kCrowdedOut);
  EXPECT_EQ(copies().size(), 2);
  cache.limit_bytes = 0;
  cache.trim();
  EXPECT_EQ(copies().size(), 1);
  running.reset();
  cache.trim();
  EXPECT_TRUE(copies().empty());
}

}  // namespace
}  // namespace traind

#include "worker/train/data_wait.h"

#include "tests/support.h"

namespace traind {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr Loader::Times kComputing{.busy = 10, .running = 9, .queued = 0.5};

TEST(DataAdvice, NamesWhereTheTimeWent) {
  const LoaderOptions options{.threads = 4};
  const CacheStatus cached{.state = CacheStatus::kInUse, .hits = 100};
  const Loader::Times blocked{.busy = 10, .running = 2, .queued = 1};
  EXPECT_EQ(advise_on_data({kComputing, cached}, options, 4),
            "preparing samples keeps the loader's 4 threads busy; give the device more cores");
  EXPECT_THAT(advise_on_data({kComputing, cached}, options, 32), Not(HasSubstr("more cores")));
  EXPECT_THAT(advise_on_data({blocked}, options, 4), HasSubstr("waits for storage; move the data"));
  EXPECT_THAT(advise_on_data({blocked, cached}, options, 4), HasSubstr("waits for the cache's disk"));
  EXPECT_THAT(advise_on_data({{.busy = 10, .running = 3, .queued = 6}}, options, 4), HasSubstr("for a free core"));
  EXPECT_THAT(advise_on_data({{.busy = 10}}, options, 4), Not(HasSubstr("storage")));
}

TEST(DataAdvice, NamesTheCacheAndTheAugmentationsThatAreOn) {
  const LoaderOptions options{.transform = {.rand_augment = 9, .noise = 0.1}, .cache = {.limit_bytes = 1 << 30}};
  const auto advice = [&](CacheStatus::State state) {
    return advise_on_data({kComputing, {.state = state, .bytes = int64_t{3} << 30, .misses = 100}}, options, 1);
  };
  EXPECT_EQ(advice(CacheStatus::kOverLimit),
            "decoding photos keeps the loader's thread busy; raise --cache-limit from 1.0 GiB to hold the 3.0 GiB of "
            "decoded photos, or give the device more cores, or store the photos as smaller JPEGs, or turn off "
            "augment.rand_augment or noise");
  EXPECT_THAT(advice(CacheStatus::kInUse), HasSubstr("wait for the cache to fill"));
  EXPECT_THAT(advice(CacheStatus::kDiskFull), HasSubstr("free disk space"));
}

TEST(DataWatch, BlamesTheDataOnlyForTimeThatTheDeviceLoses) {
  double waited = 0;
  DataWatch watch({}, 1);
  // Four steps of half a second, and one more if the watch wants to time it.
  const auto period = [&](double wait, double on_device) {
    for (int step = 0; step < 5; ++step) {
      if (watch.wants_device_time()) watch.set_device_time(on_device);
      waited += wait;
      if (watch.add_step(0.5, waited, [] { return LoaderActivity{kComputing}; })) return watch.verdict();
    }
    throw std::logic_error("no verdict");
  };
  watch.add_step(30, waited = 29, [] { return LoaderActivity(); });
  EXPECT_FALSE(period(0.04, 0.46));
  EXPECT_DOUBLE_EQ(period(0.25, 0.25).value().share(), 0.5);
  // On a GPU, the host waits for nearly all of a step as soon as the loader is the slower.
  EXPECT_FALSE(period(0.49, 0.47));
  EXPECT_DOUBLE_EQ(period(0.49, 0.125).value().share(), 0.75);
  EXPECT_FALSE(period(0, 0.5));
}

}  // namespace
}  // namespace traind

#include "worker/train/data_wait.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/text.h"

namespace traind {
namespace {

constexpr double kPeriodSeconds = 2;
constexpr double kLeastShare = 0.1;

std::string cache_remedy(const CacheStatus& cache, int64_t limit_bytes) {
  const std::string size = format_bytes(cache.bytes);
  switch (cache.state) {
    case CacheStatus::kOverLimit:
      if (cache.object_bytes > 0) {
        return fmt::format("raise --cache-limit from {} to hold the {} of objects and the {} of decoded photos",
                           format_bytes(limit_bytes), format_bytes(cache.object_bytes), size);
      }
      return fmt::format("raise --cache-limit from {} to hold the {} of decoded photos", format_bytes(limit_bytes),
                         size);
    case CacheStatus::kCrowdedOut:
      return fmt::format("raise --cache-limit by {} for the decoded photos, as running jobs hold the cache", size);
    case CacheStatus::kDiskFull: return fmt::format("free disk space for the {} of decoded photos", size);
    case CacheStatus::kUnavailable: return "make the state directory's cache/photos writable, and pause and resume";
    case CacheStatus::kInUse: return cache.misses > cache.hits ? "wait for the cache to fill in the first epoch" : "";
    case CacheStatus::kOff: break;
  }
  return "";
}

std::vector<std::string_view> costly_augmentations(const LoaderOptions& options) {
  std::vector<std::string_view> keys;
  if (options.transform.rand_augment > 0) keys.emplace_back("rand_augment");
  if (options.transform.noise > 0) keys.emplace_back("noise");
  if (options.transform.erase > 0) keys.emplace_back("erase");
  if (options.mixing.mixup > 0) keys.emplace_back("mixup");
  if (options.mixing.cutmix > 0) keys.emplace_back("cutmix");
  return keys;
}

}  // namespace

std::string advise_on_data(const LoaderActivity& activity, const LoaderOptions& options, int cores) {
  const auto& [times, cache, is_remote] = activity;
  const double blocked = times.running > 0 ? times.busy - times.running - times.queued : 0;
  const bool is_cached = cache.hits > cache.misses;
  const bool decodes = cache.misses > 0 && !is_cached;
  std::string cause;
  std::vector<std::string> remedies;
  if (blocked > std::max(times.running, times.queued)) {
    if (is_remote) {
      return "the loader mostly waits for the bucket; run the daemon nearer to it, store the set as shards, or raise "
             "--cache-limit to hold the set for later epochs";
    }
    if (is_cached) {
      return "the loader mostly waits for the cache's disk; put --state-dir on a faster one, add memory, or try "
             "--cache-limit 0";
    }
    cause = "the loader mostly waits for storage";
    remedies.emplace_back("move the data and --state-dir to a fast local disk");
  } else if (times.queued > times.running) {
    cause = "the loader mostly waits for a free core";
    remedies.emplace_back("run fewer jobs or other programs beside it");
  } else {
    cause = fmt::format("{} keeps the loader's {} busy", decodes ? "decoding photos" : "preparing samples",
                        options.threads == 1 ? "thread" : fmt::format("{} threads", options.threads));
    if (options.threads >= cores) remedies.emplace_back("give the device more cores");
    if (decodes) remedies.emplace_back("store the photos as smaller JPEGs");
    if (const std::vector keys = costly_augmentations(options); !keys.empty()) {
      remedies.push_back(fmt::format("turn off augment.{}", fmt::join(keys, " or ")));
    }
    if (remedies.empty()) remedies.emplace_back("raise batch, which can give the loader more threads, or add devices");
  }
  if (std::string remedy = cache_remedy(cache, options.cache.limit_bytes); !remedy.empty()) {
    remedies.insert(remedies.begin(), std::move(remedy));
  }
  return fmt::format("{}; {}", cause, fmt::join(remedies, ", or "));
}

void DataWatch::start_period(double waited_seconds, const LoaderActivity& activity) {
  seconds_ = 0;
  steps_ = 0;
  earlier_wait_seconds_ = waited_seconds;
  earlier_ = activity;
  device_seconds_.reset();
}

void DataWatch::set_device_time(double seconds) {
  device_seconds_ = seconds;
  wants_device_time_ = false;
}

bool DataWatch::add_step(double seconds, double waited_seconds, const std::function<LoaderActivity()>& read_activity) {
  if (!std::exchange(has_started_, true)) {
    start_period(waited_seconds, read_activity());
    return false;
  }
  seconds_ += seconds;
  ++steps_;
  if (seconds_ < kPeriodSeconds) return false;
  double share = std::min((waited_seconds - earlier_wait_seconds_) / seconds_, 1.0);
  wants_device_time_ = share >= kLeastShare && !device_seconds_;
  if (wants_device_time_) return false;
  if (device_seconds_) share = std::min(share, 1 - steps_ * *device_seconds_ / seconds_);

  const LoaderActivity before = earlier_;
  start_period(waited_seconds, read_activity());
  verdict_.reset();
  if (share < kLeastShare) return true;
  LoaderActivity activity = earlier_;
  activity.times.busy -= before.times.busy;
  activity.times.running -= before.times.running;
  activity.times.queued -= before.times.queued;
  activity.cache.hits -= before.cache.hits;
  activity.cache.misses -= before.cache.misses;
  verdict_.emplace().set_share(share);
  verdict_->set_advice(advise_on_data(activity, options_, cores_));
  return true;
}

}  // namespace traind

#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <mutex>

#include "server/job_state.h"

namespace traind {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::Labels;
using prometheus::Registry;

const prometheus::Histogram::BucketBoundaries kLatencyBuckets{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60};

struct Observation {
  v1::Job job;
  Metrics::Extras extras;
  Metrics::Clock::time_point expiry;
};

// Adds series with one set of labels to a scrape.
struct Series {
  void gauge(const char* name, double value, const char* help) const {
    BuildGauge().Name(name).Help(help).Register(scrape).Add(labels).Set(value);
  }
  void counter(const char* name, double value, const char* help) const {
    BuildCounter().Name(name).Help(help).Register(scrape).Add(labels).Increment(value);
  }

  Registry& scrape;
  Labels labels;
};

Series series_of(Registry& scrape, const v1::Job& job, const v1::Rank& rank) {
  return {scrape,
          {{"job_id", job.id()}, {"device", rank.node().empty() ? rank.device() : rank.node() + "/" + rank.device()}}};
}

void add_memory(const Series& series, const v1::MemoryUsage& memory, int64_t planned_bytes) {
  series.gauge("traind_memory_max_allocated_bytes", memory.max_allocated_bytes(), "The most held by live tensors.");
  series.gauge("traind_memory_max_cached_bytes", memory.max_cached_bytes(), "The most taken from the device.");
  series.gauge("traind_memory_planned_bytes", planned_bytes, "The most that the job's plan takes.");
  series.counter("traind_memory_cache_releases_total", memory.cache_releases(),
                 "Times that memory was handed back between phases.");
  if (memory.cached_bytes() == 0) return;  // No worker has reported, or it has gone.
  series.gauge("traind_memory_allocated_bytes", memory.allocated_bytes(), "Memory held by live tensors.");
  series.gauge("traind_memory_cached_bytes", memory.cached_bytes(),
               "Memory taken from the device, allocated included.");
  series.gauge("traind_worker_resident_bytes", memory.resident_bytes(), "The worker's host memory.");
}

void add_validation(const Series& series, const v1::Validation& latest) {
  series.gauge("traind_validation_loss", latest.loss(), "The latest validation's loss.");
  for (const auto& [name, value] : latest.scores()) {
    Series named = series;
    named.labels["score"] = name;
    named.gauge("traind_validation_score", value, "Each of the latest validation's scores.");
  }
  if (latest.has_top1()) series.gauge("traind_validation_top1_ratio", latest.top1(), "The latest top-1 accuracy.");
  if (latest.has_top5()) series.gauge("traind_validation_top5_ratio", latest.top5(), "The latest top-5 accuracy.");
  if (latest.has_dice()) series.gauge("traind_validation_dice_ratio", latest.dice(), "The latest mean Dice score.");
}

std::vector<v1::Rank> ranks_of(const v1::Job& job) {
  if (!job.ranks().empty()) return {job.ranks().begin(), job.ranks().end()};
  v1::Rank only;
  only.set_device(job.device());
  *only.mutable_memory() = job.memory();
  return {only};
}

void add_job(Registry& scrape, const Observation& seen, Metrics::Clock::time_point now) {
  const v1::Job& job = seen.job;
  const std::vector<v1::Rank> ranks = ranks_of(job);
  for (const v1::Rank& rank : ranks) add_memory(series_of(scrape, job, rank), rank.memory(), job.planned_bytes());

  const Series series = series_of(scrape, job, ranks.front());
  series.gauge("traind_step", job.step(), "Optimiser steps done.");
  series.gauge("traind_planned_steps", job.total_steps(), "Optimiser steps in the whole job.");
  series.gauge("traind_eta_seconds", job.eta_seconds(), "The time that the job expects to need still.");
  series.gauge("traind_skipped_samples", job.skipped_samples(), "Files that could not be read.");
  series.gauge("traind_samples_per_second", job.samples_per_second(), "Training speed.");
  series.counter("traind_data_wait_seconds_total", seen.extras.data_wait_seconds, "Time spent waiting for data.");
  series.counter("traind_wrong_kernels_total", seen.extras.wrong_kernels,
                 "Libraries' kernels that the tuner turned down for giving other results than traind's.");
  series.gauge("traind_checkpoint_age_seconds", std::chrono::duration<double>(now - seen.extras.saved_time).count(),
               "Time since the latest checkpoint or, without one, since the worker started.");
  if (job.phase() > 0) {  // Otherwise no worker has reported.
    series.gauge("traind_epoch", job.epoch(), "The current epoch, from 1.");
    series.gauge("traind_phase", job.phase(), "The current phase, from 1.");
  }
  if (job.step() > 0) {
    series.gauge("traind_loss", job.loss(), "The latest step's training loss.");
    series.gauge("traind_learning_rate", job.lr(), "The latest step's learning rate.");
  }
  if (job.has_validation()) add_validation(series, job.validation());
}

}  // namespace

struct Metrics::State {
  // Series that last as long as the daemon. The others are made anew for each scrape.
  Registry lasting;
  prometheus::Family<prometheus::Counter>& calls =
      BuildCounter().Name("traind_rpc_requests_total").Help("Calls that have ended.").Register(lasting);
  prometheus::Family<prometheus::Histogram>& latencies =
      prometheus::BuildHistogram().Name("traind_rpc_duration_seconds").Help("How long calls took.").Register(lasting);
  prometheus::Counter& crashes = BuildCounter()
                                     .Name("traind_worker_crashes_total")
                                     .Help("Training workers that died or hung.")
                                     .Register(lasting)
                                     .Add({});
  prometheus::Counter& checkpoint_failures = BuildCounter()
                                                 .Name("traind_checkpoint_failures_total")
                                                 .Help("Checkpoints that could not be written or published.")
                                                 .Register(lasting)
                                                 .Add({});
  prometheus::Counter& preemptions = BuildCounter()
                                         .Name("traind_preemptions_total")
                                         .Help("Jobs that were queued again for one of higher priority.")
                                         .Register(lasting)
                                         .Add({});
  prometheus::Family<prometheus::Counter>& deliveries =
      BuildCounter()
          .Name("traind_webhook_deliveries_total")
          .Help("Messages delivered or abandoned, and tries that failed.")
          .Register(lasting);
  prometheus::Family<prometheus::Gauge>& pending_deliveries =
      BuildGauge().Name("traind_webhook_pending").Help("Messages that wait to be delivered.").Register(lasting);

  std::mutex mutex;
  std::map<std::string, Observation> jobs;
};

Metrics::Metrics() : state_(std::make_unique<State>()) {
  Series{state_->lasting, {{"version", TRAIND_VERSION}}}.gauge("traind_build_info", 1, "The daemon's version.");
}

Metrics::~Metrics() = default;

void Metrics::observe_job(const v1::Job& job, const Extras& extras) {
  const Clock::time_point now = Clock::now();
  const bool running = job.state() == v1::JOB_STATE_RUNNING;
  const std::lock_guard lock(state_->mutex);
  std::erase_if(state_->jobs, [&](const auto& entry) { return entry.second.expiry < now; });
  state_->jobs[job.id()] = {job, extras, running ? Clock::time_point::max() : now + kLinger};
}

void Metrics::count_worker_crash() { state_->crashes.Increment(); }

void Metrics::count_checkpoint_failure() { state_->checkpoint_failures.Increment(); }

void Metrics::count_preemption() { state_->preemptions.Increment(); }

void Metrics::count_deliveries(const std::string& webhook, const std::string& result, int64_t count) {
  state_->deliveries.Add({{"webhook", webhook}, {"result", result}}).Increment(count);
}

void Metrics::observe_pending_deliveries(const std::string& webhook, int64_t count) {
  state_->pending_deliveries.Add({{"webhook", webhook}}).Set(count);
}

void Metrics::observe_call(const std::string& method, const std::string& code, std::chrono::duration<double> duration) {
  state_->calls.Add({{"method", method}, {"code", code}}).Increment();
  state_->latencies.Add({{"method", method}}, kLatencyBuckets).Observe(duration.count());
}

std::string Metrics::render(const std::vector<v1::Device>& devices, const std::map<v1::JobState, int64_t>& job_counts,
                            Clock::time_point now) const {
  Registry scrape;
  for (const v1::Device& device : devices) {
    const Series series{scrape, {{"device", device.name()}}};
    series.gauge("traind_device_capacity_bytes", device.capacity_bytes(), "Memory that the daemon may hand out.");
    series.gauge("traind_device_reserved_bytes", device.reserved_bytes(), "Memory that running jobs' plans hold.");
    for (const v1::Library& library : device.gpu().libraries()) {
      Series{scrape, {{"device", device.name()}, {"library", library.name()}, {"version", library.version()}}}.gauge(
          "traind_device_library_up", library.problem().empty() ? 1 : 0, "Whether a GPU's library can be used.");
    }
  }
  for (int number = v1::JOB_STATE_QUEUED; number <= v1::JobState_MAX; ++number) {
    const auto state = static_cast<v1::JobState>(number);
    const int64_t count = job_counts.contains(state) ? job_counts.at(state) : 0;
    Series{scrape, {{"state", state_name(state)}}}.gauge("traind_jobs", count, "Jobs in each state.");
  }
  {
    const std::lock_guard lock(state_->mutex);
    for (const auto& [id, seen] : state_->jobs) {
      if (now <= seen.expiry) add_job(scrape, seen, now);
    }
  }
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(scrape.Collect()) + serializer.Serialize(state_->lasting.Collect());
}

std::string Metrics::render_cache(int64_t limit_bytes, const PerCacheKind<int64_t>& bytes, const CacheCounts& counts) {
  Registry scrape;
  const Series whole{scrape, {}};
  whole.gauge("traind_cache_limit_bytes", limit_bytes, "The most disk space that the cache may take.");
  whole.counter("traind_fetched_bytes_total", counts.fetched_bytes, "What workers have read from buckets.");
  for (const CacheKind kind : kCacheKinds) {
    const Series series{scrape, {{"kind", std::string(name_of(kind))}}};
    series.gauge("traind_cache_bytes", bytes[kind], "The disk space that the cache takes.");
    series.counter("traind_cache_hits_total", counts.hits[kind], "Reads that the cache answered.");
    series.counter("traind_cache_misses_total", counts.misses[kind], "Reads that had to be fetched or made.");
  }
  return prometheus::TextSerializer().Serialize(scrape.Collect());
}

}  // namespace traind

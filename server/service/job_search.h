#pragma once

#include <cstddef>
#include <cstdint>

#include "server/scheduler/scheduler.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// Like Store::list(), but also applies the filter's `search`.
v1::ListJobsResponse search_jobs(const Store& store, const v1::ListJobsRequest& filter, int64_t before, int limit,
                                 size_t max_bytes);

// Finds the jobs that the request names, and compares them.
v1::Comparison compare_found_jobs(const Store& store, const Scheduler& scheduler,
                                  const v1::CompareJobsRequest& request);

}  // namespace traind

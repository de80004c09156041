#pragma once

#include <span>

#include "server/service/job_settings.h"
#include "traind/v1/job.pb.h"

namespace traind {

// Groups the jobs that differ only in their fold, and ranks the groups by the mean of their best scores. Only groups
// whose jobs have all succeeded get a rank, and only those that are scored alike on the same data. Where the jobs have
// several such kinds, the kind with the most jobs is ranked or, of equals, the one that comes first.
v1::Comparison compare_jobs(std::span<const JobSettings> jobs);

}  // namespace traind

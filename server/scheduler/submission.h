#pragma once

#include <string>

#include "server/store/sources.h"
#include "traind/v1/job.pb.h"

namespace traind {

// A job that has been planned, and is ready to be queued.
struct Submission {
  v1::Plan plan;
  // The spec before its defaults were filled in.
  v1::JobSpec submitted;
  std::string owner;
  // Empty for none. Each owner has request ids of its own.
  std::string request_id;
  // The job takes over their folder.
  Sources sources;
};

}  // namespace traind

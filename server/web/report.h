#pragma once

#include <string>

#include "traind/v1/job.pb.h"

namespace traind {

// Writes an evaluation as one HTML document that has no script and loads nothing. `data` is the path that was scored,
// or empty for the job's validation set. To stay within `max_bytes`, which is at least a mebibyte, it leaves out the
// last classes, thumbnails and mistakes, and says so.
//
// The web page shows the sections "confusion" and "mistakes" of its <main>, so these have no inline styles.
std::string write_report(const v1::Job& job, const v1::Validation& evaluation, const std::string& data,
                         size_t max_bytes);

}  // namespace traind

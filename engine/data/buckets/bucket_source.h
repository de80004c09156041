#pragma once

#include "base/data_cache.h"
#include "engine/data/source.h"

namespace traind {

// The objects under those of the roots that are in buckets. Null if there are none. It makes no request yet.
// Endpoints and keys come from the environment. Copies of objects are kept in `cache`.
std::shared_ptr<const Source> open_buckets(const std::vector<std::filesystem::path>& roots, const DataCache& cache);

// Asks the store about the path once, and throws if that is an outage (outage.h).
void reach_store(const std::string& path);

}  // namespace traind

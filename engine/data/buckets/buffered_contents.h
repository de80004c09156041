#pragma once

#include <memory>

#include "base/file.h"

namespace traind {

// The least that a read fetches.
inline constexpr int64_t kLeastFetchBytes = 8 << 10;
// What the buffers of all files take together, beyond that much each.
inline constexpr int64_t kMostBufferedBytes = 16 << 20;

// The same bytes, for readers that take them in small pieces where each read of `remote` is a request. It fetches
// further ahead the longer the reads follow each other. A long read is passed on as it is.
std::shared_ptr<const FileContents> buffered(std::shared_ptr<const FileContents> remote);

}  // namespace traind

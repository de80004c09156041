#pragma once

#include "base/file.h"
#include "client/trainctl/upload/contents.h"

namespace traind::trainctl {

// The files that unpacking would give, without the hidden ones and without a top folder that holds all the rest. The
// whole archive is checked before this returns.
std::unique_ptr<Contents> archive_contents(File file, const Meter& meter);

// Whether the archive starts as a WebDataset shard does, with a label beside each photo.
bool is_shard(const File& file);

}  // namespace traind::trainctl

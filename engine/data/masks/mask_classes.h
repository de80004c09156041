#pragma once

#include <span>

#include "engine/data/volumes/set_classes.h"

namespace traind {

// As classes_of_volumes, for masks that are images. Reads them all, unless the cache has their census. Refuses values
// that look like strays, with the `data.labels` that settles them.
SetClasses classes_of_images(std::span<StoredCase> cases, const StoredCase::Context& context,
                             const DatasetJson& description);

}  // namespace traind

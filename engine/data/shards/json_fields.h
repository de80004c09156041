#pragma once

#include <functional>
#include <string_view>

#include "engine/data/shards/index_builder.h"

namespace traind {

// Gives each value of a sample's JSON but for nulls, under its keys joined by dots. A list of one value is that value.
// Returns false if the text is not JSON.
bool for_each_json_field(std::string_view text, const std::function<void(SampleField)>& take);

}  // namespace traind

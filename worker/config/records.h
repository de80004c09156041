#pragma once

#include <string>

namespace traind {

// What the records of all tasks and formats say, as one JSON object. The manual's tables are made from it.
std::string records_as_json();

}  // namespace traind

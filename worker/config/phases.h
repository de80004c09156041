#pragma once

#include "worker/config/catalog.h"
#include "worker/config/recipe.h"

namespace traind {

// Fills in the shapes in the recipe's spec, whose `model` and `data` are resolved, then its phases and its steps.
void add_phases(Recipe& recipe, Catalog& catalog, int cores);

}  // namespace traind

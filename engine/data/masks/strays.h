#pragma once

// Telling classes from the values that a slip of the brush, JPEG or interpolation leaves in masks.

#include <span>
#include <vector>

#include "engine/data/masks/census.h"

namespace traind {

// Each label's counts over all masks, by label.
std::vector<LabelCount> totals_of(std::span<const Census> masks);

// The labels that look like classes, rising. The rest look like strays. There are at least two, if the masks have two.
// Of more than there can be classes, only one too many is given.
std::vector<Label> likely_classes(std::span<const Census> masks);

// Whether a label that is not among `classes` looks like a stray of one of them.
bool is_stray_beside(const LabelCount& total, std::span<const Label> classes);

// The one that a stray is likeliest to stand for.
size_t likeliest_class(const LabelCount& stray, std::span<const Label> classes);

}  // namespace traind

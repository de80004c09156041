#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/training/steps.h"

namespace traind {

// For each of a new head's classes: the row of the stored head that has its name, if one has.
using RowSources = std::vector<std::optional<size_t>>;

RowSources match_classes(const std::vector<std::string>& stored, const std::vector<std::string>& wanted);

// Overwrites each row of `head` that has a source. If the outputs `compete`, the others get the mean of the
// `stored_rows` rows added, so that a new class starts with a middling logit and takes no sample from an old one.
void take_rows(std::span<float> head, const RowSources& sources, std::span<const float> stored, size_t stored_rows,
               bool compete);

// Turns the weight or the bias of a head that gives standardised values into that of one that gives the targets' units.
void fold_scale(std::span<float> head, bool is_bias, const TargetScale& scale);

// The reverse, for the rows that have a source, or for all if `sources` is null.
void unfold_scale(std::span<float> head, bool is_bias, const TargetScale& scale, const RowSources* sources);

}  // namespace traind

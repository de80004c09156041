#pragma once

// What a job makes of its validations: when to have one, which is the best, and when to stop.

#include <optional>
#include <string>

#include "traind/internal/manifest.pb.h"

namespace traind {

// Whether the end of this epoch, counted from 1, calls for a validation.
bool validates_after(const v1::ValidationSpec& spec, int64_t epoch);

// Counts `result` in the cursor, unless it lacks the metric. Returns whether it is the best so far; the earlier one
// wins a tie.
bool track_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor);

// Checkpoints from before absent classes were left out of Dice scored those as 1, and no true score might ever beat
// that. Forgets such a best Dice if `result` shows that the validation set has absent classes.
void forget_inflated_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor);

// Why training ends here, if the target is reached or the patience is spent.
std::optional<std::string> reason_to_stop(const v1::ValidationSpec& spec, const internal::Cursor& cursor);

}  // namespace traind

#pragma once

// The defaults of `model.lora`.

#include "worker/config/recipe.h"

namespace traind {

// Fills in the rank and alpha, if the job has LoRA. A job with resume_from first takes what it leaves open from there.
void resolve_lora(v1::JobSpec& spec, const Locations& locations);

// At submit: chooses the targets or checks them, unfreezes what is new and, on a CPU, chooses a micro-batch. `trial` is
// the recipe as it completes without these, and `classes` are the data's.
void fit_lora_to_model(Recipe& recipe, const Recipe& trial, const std::vector<std::string>& classes, bool is_on_cpu);

}  // namespace traind

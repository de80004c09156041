#pragma once

#include "engine/models/model.h"

namespace traind {

// What the convolutional families offer as ModelOptions::global_pool.
std::vector<std::string> convolutional_pools();

// N,...,C to N,C, or to N,2C for "catavgmax".
Value global_pool(Value x, const std::string& kind);

// What a convolutional network's classifier reads: the global pool, then dropout.
Value pooled_features(const Scope& root, Value x, const ModelOptions& options);

}  // namespace traind

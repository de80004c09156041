#pragma once

#include "engine/models/model.h"

namespace traind {

// He et al., "Deep Residual Learning for Image Recognition", with the bottleneck's stride on its 3x3 convolution.
std::vector<Model> resnet_family();

}  // namespace traind

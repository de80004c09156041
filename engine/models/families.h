#pragma once

#include "engine/models/model.h"

namespace traind {

// timm's, for ViT and ConvNeXt.
inline constexpr double kLayerNormEpsilon = 1e-6;

// He et al., "Deep Residual Learning for Image Recognition", with the bottleneck's stride on its 3x3 convolution.
std::vector<Model> resnet_family();

// Tan and Le, "EfficientNet: Rethinking Model Scaling for Convolutional Neural Networks".
std::vector<Model> efficientnet_family();

// Huang et al., "Densely Connected Convolutional Networks".
std::vector<Model> densenet_family();

// Liu et al., "A ConvNet for the 2020s".
std::vector<Model> convnext_family();

// Dosovitskiy et al., "An Image is Worth 16x16 Words", and Oquab et al., "DINOv2", which adds layer scales.
std::vector<Model> vit_family();

// Ronneberger et al., "U-Net", with the strided convolutions and instance norms of nnU-Net. `unet3d` is MLPerf's.
std::vector<Model> unet_family();

// Lin et al., "Feature Pyramid Networks", under the anchor-free head of Tian et al., "FCOS".
std::vector<Model> detector_family();

// Multiplies each channel by its `gamma`, which starts at `initial`: Touvron et al., "Going Deeper with Image
// Transformers".
Value layer_scale(const Scope& scope, Value x, double initial);

// The stages of the trunk that is called `backbone`, as the module kBackboneModule.
Values backbone_stages(const Scope& root, Value images, std::string_view backbone);

}  // namespace traind

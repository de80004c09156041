traind_library(models
  SOURCES convnext.cpp densenet.cpp detector.cpp efficientnet.cpp model.cpp pooled_features.cpp positions.cpp resnet.cpp
    unet.cpp vit.cpp
  PUBLIC traind_nn)

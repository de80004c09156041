traind_library(ops
  SOURCES
    attention.cpp collective.cpp convolution.cpp elementwise.cpp gather.cpp integer.cpp loss.cpp matmul.cpp
    normalization.cpp pooling.cpp reduction.cpp stop_gradient.cpp view.cpp window.cpp
  PUBLIC traind_graph)

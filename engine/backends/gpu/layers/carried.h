#pragma once

// The fused passes that the product kernel on matrix instructions carries.

#include "engine/backends/gpu/fused/pass_code.h"
#include "engine/backends/gpu/layers/gemm.h"

namespace traind::gpu {

struct CarriedPass {
  PassCode code() const { return {step->launch, shape, held}; }
  int64_t registers() const { return shape.registers(step->launch); }

  const Step* step;
  PassShape shape;
  Held held;
};

// By default there are none. It points into the compound launch.
struct Carried {
  int64_t samples() const { return epilogue ? epilogue->shape.samples : 1; }
  bool reduces() const { return epilogue && epilogue->shape.kind != PassShape::kElementwise; }

  // Where an argument of the bare product is in the whole launch.
  Argument locate(const Argument& argument) const {
    return compound == nullptr ? argument : compound->locate(*product, argument);
  }

  const Compound* compound = nullptr;
  const Step* product = nullptr;
  std::optional<CarriedPass> prologue;
  std::optional<CarriedPass> epilogue;
  int made_input = -1;  // The product's input that the prologue makes.
  bool stores_product = true;
};

// Nothing if the kernel cannot carry all the passes. `product` is that of the compound's `step`.
std::optional<Carried> passes_to_carry(const Compound& compound, const Step& step, const Product& product);

// The recipe for `launch`, which is the bare product, with the passes. It splits the depth no more than the plain
// kernel does. Nothing if the passes leave the product too few registers, or too few blocks.
std::optional<Recipe> gemm_mma_recipe(const Launch& launch, const DeviceInfo& device, const Product& product,
                                      MatrixFamily family, const Carried& carried = {});

}  // namespace traind::gpu

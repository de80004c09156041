#pragma once

// How far a sound kernel's results may be from the exact ones, element by element. A sound kernel reads its inputs
// exactly, computes and sums in fp32 in any order, and rounds each result to the nearest value of its type. So an
// element's bound depends on its own magnitude and on those of the terms that went into it, and on no other element.

#include "engine/backends/reference/kernels.h"

namespace traind::reference {

// Where the kernels of a 16-bit matmul, convolution or attention may round to 16 bits.
enum class Rounding {
  kAtStores,  // Each result, once. Our own kernels do so, but for attention on matrix instructions.
  // As a vendor's kernels for tensor cores may: each result twice, attention's probabilities and their gradients on the
  // way to the next product, and the transformed operands of a Winograd convolution.
  kAlsoInside,
};

// The most that rounding to the type changes a value of this magnitude: half a unit in the last place.
double rounding_error(DType dtype, double magnitude);

// For each element of `exact`, which is compute(launch, inputs). A fused pass or a product may have `input_errors`: how
// far each element that its kernel reads may be from that of `inputs`.
Arrays error_bounds(const Launch& launch, const Arrays& inputs, const Arrays& exact, Rounding rounding,
                    const Arrays& input_errors = {});

// The rest are the parts of error_bounds().

// The error of one fp32 operation or library function, as a share of its result: four units in the last place.
constexpr double kOperationError = 0x1p-21;

// The error of an fp32 sum, as a share of the sum of its terms' magnitudes. It allows 128 additions that each lose a
// whole unit in the last place of that. Tensor cores, which truncate, add a block of products at once, and a long sum's
// partial sums stay far below that magnitude when its terms have both signs.
constexpr double kSumError = 0x1p-16;

// Each gives the errors before the results are stored. `inside` is the type that intermediate operands are rounded to.
Arrays fused_errors(const Launch& launch, const Arrays& inputs, const Arrays& input_errors);
Arrays attention_errors(const Launch& launch, const Arrays& inputs, const Array& log_sums, DType inside);
Arrays attention_gradient_errors(const Launch& launch, const Arrays& inputs, DType inside);

// The arrays with the sign of each element dropped.
Arrays magnitudes(Arrays arrays);

}  // namespace traind::reference

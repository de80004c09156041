#pragma once

// The source of one fused pass, for any kernel to run. It is a namespace with:
//
//   struct Operands;                   // The pointers, in the order of parameters().
//   struct Sizes;                      // All extents, strides and constants, so that layers share a source.
//   struct Pass {                      // Made as Pass{operands, sizes}, by each thread.
//     using Position;                  // The unsigned type of rows and columns.
//     kWidth, kBatch;                  // As in PassShape.
//     struct Row;                      // What is loaded for one vector.
//     void clear();                    // Empties the accumulators. A pass with reductions needs it first.
//     void enter(Position column);     // Loads and computes what is the same in all rows.
//     void load(Row&, Position row);
//     void compute(const Row&, Position row);  // Stores the vector's results, and accumulates.
//     void each_reduction(visit);      // For finish() in kernels/passes.cuh.
//   };

#include "engine/backends/gpu/fused/mapping.h"
#include "engine/backends/gpu/sizes.h"
#include "engine/passes/compound.h"

namespace traind::gpu {

// The size of `tickets` in kernels/passes.cuh.
constexpr int64_t kTickets = 8192;

// An operand of the domain's size that the kernel passes in registers, as a fused::Vector of one pack.
struct Held {
  std::optional<int> input;   // load() skips it, and the kernel sets the Row's member `held`.
  std::optional<int> output;  // compute() returns it, and does not store it.
};

struct Parameter {
  std::string type;   // Such as "const bf16*".
  Argument argument;  // In the pass's own launch.
};

class PassCode {
 public:
  PassCode(const Launch& pass, const PassShape& shape, const Held& held = {});

  // The kernel may add what it needs to run the pass. There is always `rows`.
  Sizes& sizes() { return sizes_; }
  const Sizes& sizes() const { return sizes_; }

  // Lets `parts` blocks share the results of each of `tiles`, where a block has `rows` threads for a result. There may
  // be at most kTickets tiles. Returns the bytes of the workspace that finish() then needs.
  int64_t share(int64_t tiles, int64_t parts, int64_t rows);

  // The floats of shared memory that finish() needs, with a team that is Down.
  int64_t scratch_floats(int threads) const { return int64_t{threads} * width_ * widest_accumulator_; }

  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::string definition(std::string_view name) const;

 private:
  Sizes sizes_;
  std::vector<Parameter> parameters_;
  std::string structs_;
  bool needs_64_bits_;
  int width_;
  int64_t results_;
  int widest_accumulator_ = 0;  // In floats, as is the next.
  int all_accumulators_ = 0;
};

// A kernel's pointers, as it collects them from its passes.
struct Signature {
  // Returns the name of the new parameter.
  std::string add(std::string_view type, const Argument& argument);
  // Returns the initialiser of the pass's Operands. The pass is `step` of `compound`, if that is given.
  std::string add(const PassCode& code, const Compound* compound = nullptr, const Step* step = nullptr);

  std::string declarations;  // Each ends in a comma.
  std::vector<Argument> arguments;
};

}  // namespace traind::gpu

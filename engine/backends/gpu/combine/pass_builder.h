#pragma once

#include <functional>
#include <map>

#include "engine/passes/program.h"

namespace traind::gpu {

// Makes one fused pass out of others. It holds each distinct instruction once.
class PassBuilder {
 public:
  // May give the register that has a view's values, which are then not loaded.
  using Supply = std::function<std::optional<int>(const View&)>;

  explicit PassBuilder(const Shape& domain) : domain_(domain) {}

  // Adds the pass's instructions, and returns their registers here.
  std::vector<int> add_instructions(const Launch& pass, const Supply& supply = {});
  void add_store(const Launch& pass, const Store& store, const std::vector<int>& registers);
  std::vector<int> add_whole(const Launch& pass, const Supply& supply = {});

  // Leaves out what no store needs.
  Launch finish(std::string label) const;

 private:
  int emit(Instruction instruction);

  Shape domain_;
  std::vector<View> inputs_;
  std::vector<View> outputs_;
  std::vector<Instruction> instructions_;
  std::vector<Store> stores_;
  std::map<std::tuple<ScalarOp, std::vector<int>, int, uint64_t>, int> registers_;
};

// The store that writes exactly this view, with no reduction. Null if there is none.
const Store* find_plain_store(const Launch& pass, const View& view);

// The shape of the pass's reductions, if it has any.
std::optional<Shape> reduced_shape(const Launch& pass);

// The pass without the stores whose outputs are all `unwanted`.
Launch without_stores(const Launch& pass, const std::function<bool(const View&)>& unwanted);

// Whether a thread has the registers for the pass.
bool is_of_bounded_size(const Launch& pass);

}  // namespace traind::gpu

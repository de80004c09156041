#include "worker/onnx/operators/operators.h"

namespace traind::onnx {

const std::map<std::string_view, Operator>& operators() {
  static const auto table = [] {
    std::map<std::string_view, Operator> all;
    for (const auto family :
         {activation_operators, arithmetic_operators, attention_operators, chance_operators, gather_operators,
          indexing_operators, loss_operators, norm_operators, product_operators, ranking_operators, reduction_operators,
          resize_operators, shape_operators, window_operators}) {
      for (const Operator& one : family()) all.emplace(one.type, one);
    }
    return all;
  }();
  return table;
}

const Operator* find_operator(std::string_view type) {
  const auto found = operators().find(type);
  return found == operators().end() ? nullptr : &found->second;
}

}  // namespace traind::onnx

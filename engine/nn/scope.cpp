#include "engine/nn/scope.h"

namespace traind {

Scope Scope::operator/(std::string_view child) const {
  Scope result = *this;
  if (!path_.empty()) result.path_ += '.';
  result.path_ += child;
  return result;
}

Value Scope::declare(StateSpec spec) const {
  spec.name = (*this / spec.name).path_;
  network_->graph.set_label(path_);
  const Value value = network_->state.declare(network_->graph, spec);
  if (spec.role == StateRole::kParameter) network_->parameters.push_back({std::move(spec), value});
  return value;
}

}  // namespace traind

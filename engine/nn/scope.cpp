#include "engine/nn/scope.h"

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"

namespace traind {

Scope Scope::operator/(std::string_view child) const {
  Scope result = *this;
  if (!path_.empty()) result.path_ += '.';
  result.path_ += child;
  return result;
}

Scope Scope::frozen() const {
  Scope result = *this;
  result.frozen_ = true;
  return result;
}

Scope Scope::as_next_layer() const {
  ++network_->layers;
  return *this;
}

void Scope::update_statistic(std::string_view name, Value statistic, Value value) const {
  if (network_->freezing.statistics) {
    value = statistic;  // The statistic is frozen, but its moving average is still updated.
  } else if (network_->unwritten_statistics) {
    network_->unwritten_statistics->push_back(statistic);
  } else {
    assign(statistic, value);
  }
  network_->statistics.push_back({*network_->state.find((*this / name).path_), value});
}

void Scope::count_batches(Value counter, int batches) const {
  if (!network_->freezing.statistics) assign(counter, counter + batches);
}

Value Scope::add(StateSpec spec, bool is_embedding) const {
  Network& network = *network_;
  const Scope tensor = *this / spec.name;
  spec.name = tensor.path_;
  network.tensors.push_back(spec.name);
  network.graph.set_label(path_.empty() ? spec.name : path_);

  const Value value = network.state.declare(network.graph, spec);
  if (const StateSpec* average = network.state.find(average_name(spec.name)); average != nullptr && !is_training()) {
    return network.state.declare(network.graph, *average);
  }
  if (spec.role == StateRole::kParameter && !tensor.is_frozen()) {
    network.parameters.push_back({std::move(spec), value, network.layers - 1, is_embedding});
  }
  return value;
}

}  // namespace traind

#include "engine/runtime/state.h"

#include <xxhash.h>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/memory/placement.h"
#include "engine/tensor/arithmetic.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

int64_t padded_bytes(const StateSpec& spec) { return round_up(spec.shape.count() * size_of(DType::kF32), kAlignment); }

int64_t taps_of(const StateSpec& spec) { return spec.shape.count() / spec.shape[0] / spec.shape.back(); }

// Transposes each of the consecutive matrices in `values`.
void transpose_each(std::span<float> values, int64_t rows, int64_t columns) {
  if (rows == 1 || columns == 1) return;
  std::vector<float> matrix(rows * columns);
  for (; !values.empty(); values = values.subspan(matrix.size())) {
    std::ranges::copy(values.first(matrix.size()), matrix.begin());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) values[column * rows + row] = matrix[row * columns + column];
    }
  }
}

// Marsaglia's polar method, which gives two numbers for one logarithm. Each part has a stream of its own, so that the
// cores can share them.
void draw_normal(std::span<float> values, float deviation, uint64_t key) {
  constexpr size_t kPart = 1 << 14;
#pragma omp parallel for if (values.size() > kPart)
  for (size_t begin = 0; begin < values.size(); begin += kPart) {
    Random random{key, begin};
    const size_t end = std::min(begin + kPart, values.size());
    for (size_t at = begin; at < end;) {
      const auto x = static_cast<float>(random.uniform(-1, 1));
      const auto y = static_cast<float>(random.uniform(-1, 1));
      const float square = x * x + y * y;
      if (square >= 1 || square == 0) continue;
      const float scale = deviation * std::sqrt(-2 * std::log(square) / square);
      values[at++] = x * scale;
      if (at < end) values[at++] = y * scale;
    }
  }
}

void draw(std::span<float> values, const Initializer& initializer, Random random) {
  const double scale = initializer.scale;
  switch (initializer.kind) {
    case Initializer::kNormal: return draw_normal(values, static_cast<float>(scale), random.next());
    case Initializer::kConstant: return std::fill(values.begin(), values.end(), static_cast<float>(scale));
    case Initializer::kUniform:
      for (float& value : values) value = static_cast<float>(random.uniform(-scale, scale));
  }
}

}  // namespace

Shape StateSpec::stored_shape() const {
  if (!channels_last) return shape;
  Shape stored{shape[0], shape.back()};
  for (int axis = 1; axis < shape.rank() - 1; ++axis) stored.push_back(shape[axis]);
  return stored;
}

Value StateTable::declare(Graph& graph, const StateSpec& spec) {
  if (const StateSpec* known = find(spec.name); known == nullptr) {
    positions_[spec.name] = specs_.size();
    specs_.push_back(spec);
  } else if (known->shape != spec.shape) {
    refuse("{} cannot be both {} and {}", spec.name, to_string(known->stored_shape()), to_string(spec.stored_shape()));
  }
  return state(graph, spec.name, {DType::kF32, spec.shape});
}

const StateSpec* StateTable::find(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &specs_[found->second];
}

int64_t StateTable::bytes() const {
  int64_t total = 0;
  for (const StateSpec& spec : specs_) total += padded_bytes(spec);
  return total;
}

int64_t StateTable::parameter_count() const {
  int64_t total = 0;
  for (const StateSpec& spec : specs_) total += spec.role == StateRole::kParameter ? spec.shape.count() : 0;
  return total;
}

State::State(Allocator& allocator, StateTable table) : allocator_(allocator), table_(std::move(table)) {
  const bool isolated = allocator.backend().isolates_tensors();
  if (!isolated) blocks_.push_back(allocator.take(table_.bytes()));
  int64_t offset = 0;
  for (const StateSpec& spec : table_.specs()) {
    if (isolated) blocks_.push_back(allocator.take(spec.shape.count() * size_of(DType::kF32)));
    addresses_[spec.name] = blocks_.back().get() + (isolated ? 0 : offset);
    offset += padded_bytes(spec);
    if (spec.role == StateRole::kConstant) write(spec.name, spec.contents());
  }
  allocator_.count_tensors(table_.bytes());
}

State::~State() { allocator_.count_tensors(-table_.bytes()); }

void State::initialize(uint64_t seed) {
  int64_t largest = 0;
  for (const StateSpec& spec : table_.specs()) largest = std::max(largest, spec.contents ? 0 : spec.shape.count());
  std::vector<float> buffer(largest);
  for (const StateSpec& spec : table_.specs()) {
    if (spec.contents) continue;
    const std::span values = std::span(buffer).first(spec.shape.count());
    draw(values, spec.initializer, Random{seed, XXH3_64bits(spec.name.data(), spec.name.size())});
    allocator_.backend().upload(std::as_bytes(values), address(spec.name));
  }
  buffer = std::vector<float>();  // The plan has room for one tensor.
  for (const StateSpec& spec : table_.specs()) {
    if (spec.contents) write(spec.name, spec.contents());
  }
  restart_averages();
}

void State::restart_averages() {
  for (const StateSpec& spec : table_.specs()) {
    const StateSpec* average = table_.find(average_name(spec.name));
    if (average == nullptr) continue;
    std::vector<std::byte> bytes(spec.shape.count() * size_of(DType::kF32));
    allocator_.backend().download(address(spec.name), bytes);
    allocator_.backend().upload(bytes, address(average->name));
  }
}

std::vector<float> State::read(const std::string& name) const {
  const std::byte* from = address(name);
  const StateSpec& spec = *table_.find(name);
  std::vector<float> values(spec.shape.count());
  allocator_.backend().download(from, std::as_writable_bytes(std::span(values)));
  if (spec.channels_last) transpose_each(values, taps_of(spec), spec.shape.back());
  return values;
}

void State::write(const std::string& name, std::span<const float> values) {
  std::byte* to = address(name);
  const StateSpec& spec = *table_.find(name);
  if (std::ssize(values) != spec.shape.count()) {
    refuse("{} has {} values, not {}", name, spec.shape.count(), values.size());
  }
  if (!spec.channels_last) return allocator_.backend().upload(std::as_bytes(values), to);
  // One output channel at a time, so that no second copy of a large weight is held.
  std::vector<float> piece(values.size() / spec.shape[0]);
  for (size_t begin = 0; begin < values.size(); begin += piece.size()) {
    std::ranges::copy(values.subspan(begin, piece.size()), piece.begin());
    transpose_each(piece, spec.shape.back(), taps_of(spec));
    allocator_.backend().upload(std::as_bytes(std::span(piece)), to + begin * sizeof(float));
  }
}

std::byte* State::address(const std::string& name) const {
  const auto found = addresses_.find(name);
  if (found == addresses_.end()) fail(ErrorCode::kNotFound, "there is no state named {}", name);
  return found->second;
}

}  // namespace traind

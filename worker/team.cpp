#include "worker/team.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <sstream>

#include "engine/runtime/state.h"

namespace traind {

std::vector<std::string> Team::gather(const std::string& own) const {
  return ranks_ ? ranks_->gather(own) : std::vector{own};
}

void Team::add_up(std::span<double> values) const {
  const std::vector<std::string> all = gather({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  std::ranges::fill(values, 0);
  std::vector<double> terms(values.size());
  for (const std::string& bytes : all) {
    std::memcpy(terms.data(), bytes.data(), values.size_bytes());
    std::ranges::transform(values, terms, values.begin(), std::plus{});
  }
}

Team::Texts Team::pool(const Texts& own) const {
  std::ostringstream written;
  for (const auto& [key, value] : own) written << std::quoted(key) << std::quoted(value);
  Texts all;
  for (const std::string& text : gather(written.str())) {
    std::istringstream read(text);
    for (std::string key, value; read >> std::quoted(key) >> std::quoted(value);) all.emplace(key, value);
  }
  return all;
}

std::vector<int> Team::strays(const State& state) const {
  uint64_t hash = 0;
  for (const StateSpec& spec : state.table().specs()) {
    if (spec.role == StateRole::kAccumulator) continue;  // It holds a rank's own gradients.
    const std::vector<float> values = state.read(spec.name);
    hash = XXH3_64bits_withSeed(values.data(), std::span(values).size_bytes(), hash);
  }
  const std::vector<std::string> hashes = gather(std::to_string(hash));
  std::vector<int> result;
  for (int rank = 1; rank < size(); ++rank) {
    if (hashes[rank] != hashes[0]) result.push_back(rank);
  }
  return result;
}

}  // namespace traind

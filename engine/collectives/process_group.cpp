#include "engine/collectives/process_group.h"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <sstream>

namespace traind {

std::vector<std::string> ProcessGroup::all_gather(const std::string& own) const {
  return ranks_ ? ranks_->gather(own) : std::vector{own};
}

void ProcessGroup::all_reduce(std::span<double> values) const {
  if (size() == 1) return;
  const std::vector<std::string> all = all_gather({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  std::ranges::fill(values, 0);
  std::vector<double> terms(values.size());
  for (const std::string& bytes : all) {
    std::memcpy(terms.data(), bytes.data(), values.size_bytes());
    std::ranges::transform(values, terms, values.begin(), std::plus{});
  }
}

ProcessGroup::Texts ProcessGroup::merge(const Texts& own) const {
  std::ostringstream written;
  for (const auto& [key, value] : own) written << std::quoted(key) << std::quoted(value);
  Texts all;
  for (const std::string& text : all_gather(written.str())) {
    std::istringstream read(text);
    for (std::string key, value; read >> std::quoted(key) >> std::quoted(value);) all.emplace(key, value);
  }
  return all;
}

}  // namespace traind

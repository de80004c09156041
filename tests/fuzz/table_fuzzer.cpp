// An input is one byte that chooses the task and two keys, and then a table. Three photos lie beside it.

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/data/format.h"
#include "engine/data/roots.h"
#include "tests/fuzz/fuzzer.h"

namespace traind::fuzz {
namespace {

bool write_photos() {
  using namespace std::string_view_literals;
  std::filesystem::create_directory(folder() / "photos");
  for (const char* name : {"a.gif", "b.gif", "photos/c.gif"}) {
    file_of(name, "GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"sv);
  }
  return true;
}

bool is_sound(const Dataset& set, int64_t index) {
  const DatasetInfo& info = set.info();
  std::vector<float> values(info.outputs);
  int32_t label = 0;
  set.read_targets(index, Sample()
                              .add(fields::kLabel, std::span(&label, 1))
                              .add(fields::kTags, std::span(values))
                              .add(fields::kValues, std::span(values)));
  return label >= 0 && label < info.outputs && std::ssize(info.classes) == info.outputs &&
         std::ranges::all_of(
             values, [](float value) { return std::isfinite(value); }) &&
         (index == 0 || set.name(index - 1) < set.name(index));
}

}  // namespace

void parse(std::string_view input) {
  [[maybe_unused]] static const bool has_photos = write_photos();
  if (input.empty()) return;
  file_of("table.csv", input.substr(1));
  const DataRoots roots({folder()});
  const std::array<std::string_view, 4> targets{"", fields::kLabel, fields::kTags, fields::kValues};
  ScanRequest request{.source = roots, .path = folder() / "table.csv", .target = targets[input[0] & 3]};
  if ((input[0] & 4) != 0) request.table.label_separator = "|";
  if ((input[0] & 8) != 0) request.table.group_column = "patient";
  std::shared_ptr<const Dataset> set;
  try {
    set = find_format("table").scan(request);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kPermissionDenied) return;  // A cell may name a path outside the roots.
    throw;
  }
  for (int64_t index = 0; index < set->info().samples; ++index) require([&] { return is_sound(*set, index); });
}

}  // namespace traind::fuzz

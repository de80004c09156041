#include <algorithm>

#include "base/utf8.h"
#include "tests/fuzz/fuzzer.h"
#include "worker/config/validation_list.h"

void traind::fuzz::parse(std::string_view input) {
  file_of("names.txt", input);
  v1::DataSpec data;
  data.add_validation_list("names.txt");
  resolve_validation_list(data, {.roots = DataRoots({folder()}), .base = folder()});
  const auto is_name = [](const std::string& name) {
    return !name.empty() && name.find_first_of("\r\n") == std::string::npos && valid_utf8(name) == name;
  };
  require([&] { return !data.validation_list().empty() && std::ranges::all_of(data.validation_list(), is_name); });
}

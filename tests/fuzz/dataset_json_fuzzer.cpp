// An input is the dataset.json of a folder that has one case.

#include "engine/data/roots.h"
#include "engine/data/volumes/cases.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  file_of("case_x.npy", "");
  file_of("case_y.npy", "");
  file_of("dataset.json", input);
  const auto classes = list_cases(DataRoots({folder()}), folder()).description.classes;
  require([&] { return classes.empty() || (classes.size() > 1 && classes.begin()->first == 0); });
}

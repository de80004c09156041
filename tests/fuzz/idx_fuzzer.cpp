// An input is one byte with the size of the labels' file, that file, and the images' file.

#include "engine/data/format.h"
#include "engine/data/roots.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  if (input.empty()) return;
  const std::string_view labels = input.substr(1, static_cast<uint8_t>(input[0]));
  file_of("labels", labels);
  file_of("images", input.substr(1 + labels.size()));
  const std::shared_ptr<const Dataset> set = find_format("idx").scan({DataRoots({folder()}), folder() / "images"});
  require([&] {
    const Transform transform{.height = 4, .width = 4, .channels = 1};
    std::vector<std::byte> pixels(transform.shape().count());
    int32_t label = 0;
    Random random{0};
    const auto skipped = set->reader(transform)->read(
        set->info().samples - 1, random,
        Sample().add(fields::kImage, std::span(pixels)).add(fields::kLabel, std::span(&label, 1)));
    return !skipped && label < set->info().outputs;
  });
}

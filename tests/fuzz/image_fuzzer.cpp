// The decoders are libraries. This is for our code around them: headers, windows, rows, strips and tiles.

#include <algorithm>
#include <vector>

#include "engine/data/image.h"
#include "engine/data/masks/census.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  file_of("photo", input);
  const auto use = static_cast<Image::Use>(input.size() % 3);
  const std::unique_ptr<Image> image = open_image(File::open(folder() / "photo", O_RDONLY), use);
  const Image::Header header = image->header();
  if (header.buffer_bytes > 8 << 20 || header.width * header.height > 1 << 18) return;  // A job would plan for it.
  const bool is_cropped = input.size() % 2 == 1;
  Image::Window window{.drops_alpha = input.size() % 4 > 1};
  window.left = is_cropped ? header.width / 2 : 0;
  window.width = header.width - window.left;
  window.top = is_cropped ? header.height / 2 : 0;
  image->start(window);
  std::vector<uint8_t> copy(window.width * header.pixel_bytes());
  for (int64_t row = window.top; row < header.height; ++row) std::copy_n(image->next_row(), copy.size(), copy.data());
  image->finish();
  if (use == Image::Use::kLabels) take_census(File::open(folder() / "photo", O_RDONLY));
}

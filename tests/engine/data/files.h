#pragma once

// The bytes of small data files, for tests to write.

#include <png.h>

#include <string>
#include <vector>

#include "engine/tensor/random.h"
#include "tests/support.h"

namespace traind {

template <typename T, typename Allocator = std::allocator<T>>
std::string packed(const std::vector<T, Allocator>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string noise(size_t bytes, uint64_t seed) {
  Random random({seed});
  std::string result(bytes, '\0');
  for (char& byte : result) byte = static_cast<char>(random.next());
  return result;
}

inline std::string npy_file(const std::string& dtype, const std::string& shape, const std::string& data,
                            const std::string& fortran = "False") {
  const std::string header = "{'descr': '" + dtype + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
  return std::string("\x93NUMPY\1\0", 8) + packed<uint16_t>({static_cast<uint16_t>(header.size())}) + header + data;
}

inline std::string idx_file(std::vector<uint32_t> shape, const std::string& data) {
  shape.insert(shape.begin(), 0x800 + shape.size());
  for (uint32_t& number : shape) number = __builtin_bswap32(number);
  return packed(shape) + data;
}

// `pixels` is RGB.
inline std::string png_file(uint32_t width, uint32_t height, const std::string& pixels) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = PNG_FORMAT_RGB};
  std::string file(2 * pixels.size() + 1024, '\0');
  size_t size = file.size();
  EXPECT_TRUE(png_image_write_to_memory(&image, file.data(), &size, 0, pixels.data(), 0, nullptr));
  return file.substr(0, size);
}

// A folder of `count` 16 x 16 photos of noise, named from 000.png.
inline void write_photos(const std::filesystem::path& folder, int count) {
  for (int index = 0; index < count; ++index) {
    write_file(folder / fmt::format("{:03}.png", index), png_file(16, 16, noise(16 * 16 * 3, index)));
  }
}

// Its header is whole, so only decoding finds the damage.
inline void truncate_photo(const std::filesystem::path& path) {
  std::filesystem::resize_file(path, std::filesystem::file_size(path) * 9 / 10);
}

}  // namespace traind

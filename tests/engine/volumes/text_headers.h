#pragma once

// NRRD and MetaImage files for tests to write, from the formats' specifications.

#include <fmt/format.h>

#include "tests/engine/volumes/files.h"

namespace traind {

// With gzip's wrapper, or with zlib's.
inline std::string deflated(std::string bytes, bool as_gzip) {
  z_stream stream{};
  deflateInit2(&stream, 1, Z_DEFLATED, as_gzip ? 31 : 15, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

// Of floats, and without the empty line that ends it.
inline std::string nrrd_header(std::span<const int64_t> sizes, std::string_view more = "encoding: raw\n") {
  return fmt::format("NRRD0004\n# a comment\ntype: float\ndimension: {}\nsizes: {}\nendian: little\n{}", sizes.size(),
                     fmt::join(sizes, " "), more);
}

inline std::string nrrd_file(const Extent& extent, const Voxels& field, std::string_view more = "") {
  return nrrd_header(extent, "encoding: raw\n").append(more) + '\n' + voxel_bytes(extent, field, true);
}

inline std::string meta_header(std::span<const int64_t> sizes, std::string_view more = "",
                               std::string_view voxels = "LOCAL") {
  return fmt::format("ObjectType = Image\nNDims = {}\nDimSize = {}\nElementType = MET_FLOAT\n{}ElementDataFile = {}\n",
                     sizes.size(), fmt::join(sizes, " "), more, voxels);
}

}  // namespace traind

#pragma once

// Small volumes for tests to write. The bytes follow the formats' specifications, and use none of the code under test.

#include <fcntl.h>
#include <zlib.h>

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "engine/data/roots.h"
#include "engine/data/volumes/volume_set.h"
#include "tests/support.h"

namespace traind {

using Voxels = std::function<float(int64_t d, int64_t h, int64_t w)>;

// Tells every voxel of a small volume from the rest, and is linear, so that interpolation keeps it.
inline float ramp(double d, double h, double w) { return static_cast<float>(10000 * d + 100 * h + w); }
inline float nothing(int64_t /*d*/, int64_t /*h*/, int64_t /*w*/) { return 0; }
inline float stripes(int64_t d, int64_t h, int64_t w) { return (d + 2 * h + w / 2) % 3; }

template <typename T>
void put(std::string& bytes, size_t offset, T value) {
  std::memcpy(&bytes[offset], &value, sizeof(T));
}

// As f32, with D fastest or with W.
inline std::string voxel_bytes(const Extent& extent, const Voxels& field, bool d_fastest) {
  std::string bytes(voxels_in(extent) * 4, '\0');
  for (int64_t i = 0; i < voxels_in(extent); ++i) {
    const auto [d, h, w] = Extent{i / extent[2] / extent[1], i / extent[2] % extent[1], i % extent[2]};
    put(bytes, 4 * (d_fastest ? (w * extent[1] + h) * extent[0] + d : i), field(d, h, w));
  }
  return bytes;
}

// Where NIfTI-1 keeps its fields.
enum NiftiField {
  kDim = 40,
  kDatatype = 70,
  kPixdim = 76,
  kOffset = 108,
  kUnits = 123,
  kSformCode = 254,
  kSform = 280
};

inline std::string nifti_file(const Extent& extent, const std::vector<Voxels>& channels,
                              const Spacing& spacing = {1, 1, 1}) {
  std::string file(352, '\0');
  put<int32_t>(file, 0, 348);
  put<int16_t>(file, kDim, channels.size() > 1 ? 4 : 3);
  put<int16_t>(file, kDim + 8, channels.size());
  put<int16_t>(file, kDatatype, 16);
  put<int16_t>(file, kDatatype + 2, 32);
  put<float>(file, kOffset, 352);
  put<int16_t>(file, kSformCode, 1);
  for (int axis = 0; axis < 3; ++axis) {
    put<int16_t>(file, kDim + 2 + 2 * axis, extent[axis]);
    put<float>(file, kPixdim + 4 + 4 * axis, spacing[axis]);
    put<float>(file, kSform + 20 * axis, spacing[axis]);
  }
  file.replace(344, 3, "n+1");
  for (const Voxels& channel : channels) file += voxel_bytes(extent, channel, true);
  return file;
}

// The same volume in space, with i, j and k pointing to the ends that `orientation` names.
inline std::string nifti_file_as(std::string_view orientation, const Extent& extent, const Voxels& field,
                                 const Spacing& spacing = {1, 1, 1}) {
  const auto axis_of = [&](int stored) { return std::string_view("RASLPI").find(orientation[stored]) % 3; };
  const auto is_flipped = [&](int stored) { return std::string_view("RASLPI").find(orientation[stored]) >= 3; };
  const Voxels stored_field = [&](int64_t i, int64_t j, int64_t k) {
    Extent at{};
    for (int stored = 0; const int64_t index : {i, j, k}) {
      at[axis_of(stored)] = is_flipped(stored) ? extent[axis_of(stored)] - 1 - index : index;
      ++stored;
    }
    return field(at[0], at[1], at[2]);
  };
  std::string file = nifti_file({extent[axis_of(0)], extent[axis_of(1)], extent[axis_of(2)]}, {stored_field},
                                {spacing[axis_of(0)], spacing[axis_of(1)], spacing[axis_of(2)]});
  file.replace(kSform, 48, 48, '\0');
  for (int stored = 0; stored < 3; ++stored) {
    const size_t axis = axis_of(stored);
    put<float>(file, kSform + 16 * axis + 4 * stored, is_flipped(stored) ? -spacing[axis] : spacing[axis]);
    put<float>(file, kSform + 16 * axis + 12, is_flipped(stored) ? spacing[axis] * (extent[axis] - 1) : 0);
  }
  return file;
}

inline std::vector<std::string> all_orientations() {
  std::vector<std::string> all;
  for (const char x : {'R', 'L'}) {
    for (const char y : {'A', 'P'}) {
      for (const char z : {'S', 'I'}) {
        for (const std::string& one : {std::string{x, y, z}, {x, z, y}, {y, x, z}, {y, z, x}, {z, x, y}, {z, y, x}}) {
          all.push_back(one);
        }
      }
    }
  }
  return all;
}

inline std::string npy_volume(const Extent& extent, const Voxels& field, bool fortran = false) {
  const std::string header = fmt::format("{{'descr': '<f4', 'fortran_order': {}, 'shape': (1, {}, {}, {}), }}\n",
                                         fortran ? "True" : "False", extent[0], extent[1], extent[2]);
  std::string prefix("\x93NUMPY\1\0\0\0", 10);
  put<uint16_t>(prefix, 8, header.size());
  return prefix + header + voxel_bytes(extent, field, fortran);
}

inline void write_gzipped(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::create_directories(path.parent_path());
  gzFile file = gzopen(path.c_str(), "wb1");
  gzwrite(file, bytes.data(), bytes.size());
  ASSERT_EQ(gzclose(file), Z_OK);
}

// Leaves the values as they are.
inline const Preprocessing kRaw{.mean = {0}, .deviation = {1}};

class VolumeFolder : public testing::Test {
 protected:
  // In the Decathlon's layout.
  void add_case(const std::string& name, const Extent& extent, const Voxels& image, const Voxels& labels,
                const Spacing& spacing = {1, 1, 1}) const {
    write_gzipped(data / "imagesTr" / (name + ".nii.gz"), nifti_file(extent, {image}, spacing));
    write_gzipped(data / "labelsTr" / (name + ".nii.gz"), nifti_file(extent, {labels}, spacing));
  }
  std::shared_ptr<const VolumeSet> open(const Preprocessing& preprocessing = kRaw) const {
    return open_volumes(DataRoots({data}), data, {preprocessing, cache, 2});
  }
  std::shared_ptr<const VolumeSet> prepared(const Preprocessing& preprocessing = kRaw) const {
    auto set = open(preprocessing);
    set->prepare();
    return set;
  }
  std::string refusal(const Preprocessing& preprocessing = kRaw) const {
    return error_of([&] { open(preprocessing); });
  }

  ScratchFolder scratch;
  std::filesystem::path data = scratch.path / "data";
  DataCache cache{scratch.path / "cache", 1 << 30};
};

}  // namespace traind

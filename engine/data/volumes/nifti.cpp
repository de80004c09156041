#include "engine/data/volumes/nifti.h"

#include <nifti2_io.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>

#include "engine/data/volumes/mask_stream.h"

namespace traind {
namespace {

// Four bytes after the header say whether extensions follow.
constexpr int kExtenderBytes = 4;
// No file is this long.
constexpr double kFarthestOffset = 0x1p60;

std::optional<VoxelType> type_of(int code) {
  const std::map<int, VoxelType> types{{DT_UINT8, voxel_type<uint8_t>()},   {DT_INT8, voxel_type<int8_t>()},
                                       {DT_UINT16, voxel_type<uint16_t>()}, {DT_INT16, voxel_type<int16_t>()},
                                       {DT_UINT32, voxel_type<uint32_t>()}, {DT_INT32, voxel_type<int32_t>()},
                                       {DT_UINT64, voxel_type<uint64_t>()}, {DT_INT64, voxel_type<int64_t>()},
                                       {DT_FLOAT32, voxel_type<float>()},   {DT_FLOAT64, voxel_type<double>()}};
  return types.contains(code) ? std::optional(types.at(code)) : std::nullopt;
}

template <typename Header>
double millimetres_per_unit(const Header& header) {
  const int unit = XYZT_TO_SPACE(header.xyzt_units);
  if (unit == NIFTI_UNITS_METER) return 1000;
  return unit == NIFTI_UNITS_MICRON ? 0.001 : 1;
}

// The sform, else the qform.
template <typename Header>
std::optional<Affine> affine_of(const Header& h) {
  if (h.sform_code <= 0 && h.qform_code <= 0) return std::nullopt;
  const nifti_dmat44 qform = nifti_quatern_to_dmat44(h.quatern_b, h.quatern_c, h.quatern_d, h.qoffset_x, h.qoffset_y,
                                                     h.qoffset_z, h.pixdim[1], h.pixdim[2], h.pixdim[3], h.pixdim[0]);
  const std::array sform{h.srow_x, h.srow_y, h.srow_z};
  Affine affine;
  for (int i = 0; i < 12; ++i) {
    affine[i] = (h.sform_code > 0 ? sform[i / 4][i % 4] : qform.m[i / 4][i % 4]) * millimetres_per_unit(h);
  }
  return affine;
}

// Only the fields that place the volume are kept: a description or a file's name may identify a patient.
template <typename Header>
std::string mask_header_for(Header header, bool two_bytes) {
  header.dim[0] = std::min<int64_t>(header.dim[0], 3);
  std::fill(header.dim + header.dim[0] + 1, std::end(header.dim), 1);
  header.datatype = two_bytes ? DT_UINT16 : DT_UINT8;
  header.bitpix = two_bytes ? 16 : 8;
  header.vox_offset = sizeof(Header) + kExtenderBytes;
  header.scl_slope = 1;
  header.scl_inter = header.cal_min = header.cal_max = 0;
  header.intent_code = NIFTI_INTENT_LABEL;
  header.intent_p1 = header.intent_p2 = header.intent_p3 = 0;
  std::ranges::fill(header.intent_name, 0);
  std::ranges::fill(header.descrip, 0);
  std::ranges::fill(header.aux_file, 0);
  return std::string(reinterpret_cast<const char*>(&header), sizeof(Header)).append(kExtenderBytes, '\0');
}

}  // namespace

NiftiVolume::NiftiVolume(const File& file) : ScanFile(file) {
  if (file.size() == 0) damaged("{} is empty", name_);
  static std::once_flag silenced;
  std::call_once(silenced, nifti_set_debug_level, 0);
  const bool is_compressed = is_gzip_at(file, 0);
  std::array<char, sizeof(nifti_2_header)> buffer{};
  const std::span start =
      std::span(buffer).first(ByteStream(file, 0, is_compressed).read_some(std::as_writable_bytes(std::span(buffer))));
  const int version = start.size() >= sizeof(nifti_1_header) ? nifti_header_version(start.data(), start.size()) : -1;
  if (version == 1) {
    read_header<nifti_1_header>(start, version, is_compressed);
  } else if (version == 2) {
    read_header<nifti_2_header>(start, version, is_compressed);
  } else if (std::string_view(start.data(), start.size()).starts_with("version https://git-lfs")) {
    damaged("{} is a Git LFS pointer, not a volume; run git lfs pull", name_);
  } else {
    damaged("{} is not a NIfTI, NRRD or MetaImage file", name_);
  }
}

template <typename Header>
void NiftiVolume::read_header(std::span<const char> start, int version, bool is_compressed) {
  if (start.size() < sizeof(Header)) damaged("{} is truncated", name_);
  Header header;
  std::memcpy(&header, start.data(), sizeof(Header));
  VoxelEncoding encoding{.is_compressed = is_compressed, .is_swapped = header.sizeof_hdr != sizeof(Header)};
  if (encoding.is_swapped) swap_nifti_header(&header, version);
  if (header.magic[1] != '+') refuse("{} is the header of a .hdr and .img pair; save it as one .nii file", name_);

  const int64_t rank = header.dim[0];
  if (rank < 1 || rank > 7 || *std::min_element(header.dim + 1, header.dim + 1 + rank) < 1) {
    damaged("{} has no voxels, or its header is damaged", name_);
  }
  std::array<double, 3> extent{1, 1, 1};
  double channels = 1;
  for (int axis = 0; axis < rank; ++axis) (axis < 3 ? extent[axis] : channels) *= header.dim[axis + 1];
  for (int axis = 0; axis < 3; ++axis) {
    const double step = std::abs(header.pixdim[axis + 1]);
    spacing_[axis] = std::isnormal(step) ? step * millimetres_per_unit(header) : 1;
  }

  const std::optional<VoxelType> type = type_of(header.datatype);
  if (!type) {
    refuse("{} holds {} voxels; save integers or floats, with any channels along the fourth axis", name_,
           nifti_datatype_string(header.datatype));
  }
  encoding.type = *type;
  // Zero or NaN for a slope says that the values are not scaled.
  if (std::isnormal(header.scl_slope)) {
    encoding.slope = header.scl_slope;
    encoding.intercept = std::isfinite(header.scl_inter) ? header.scl_inter : 0;
  }
  const double offset = std::fmax(header.vox_offset, sizeof(Header) + kExtenderBytes);
  encoding.skip = static_cast<int64_t>(std::min(offset, kFarthestOffset));
  set_voxels(extent, channels, encoding);
  if (const std::optional<Affine> affine = affine_of(header)) set_affine(*affine);
  mask_headers_ = {mask_header_for(header, false), mask_header_for(header, true)};
}

std::unique_ptr<MaskWriter> NiftiVolume::mask_writer(File to, const LabelMap& labels) const {
  const LabelValues values = labels.values();
  return std::make_unique<MaskStream>(std::move(to), values, compressed() ? Compression::kGzip : Compression::kNone,
                                      mask_headers_[needs_two_bytes(values) ? 1 : 0]);
}

}  // namespace traind

#include "engine/data/volumes/nifti.h"

#include <fcntl.h>
#include <nifti2_io.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <mutex>
#include <system_error>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/volumes/mask_stream.h"

namespace traind {
namespace {

// Deflate cannot do better.
constexpr double kBestCompression = 1032;
// Four bytes after the header say whether extensions follow.
constexpr int kExtenderBytes = 4;

template <typename... Args>
[[noreturn]] void damaged(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::kDataLoss, format, std::forward<Args>(args)...);
}

template <typename Stored>
void to_floats(const std::byte* from, std::span<float> to, double slope, double intercept) {
  const auto stored = [&](size_t i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof(Stored), sizeof(Stored));
    return value;
  };
  if (slope == 1 && intercept == 0) {
    for (size_t i = 0; i < to.size(); ++i) to[i] = static_cast<float>(stored(i));
  } else {
    for (size_t i = 0; i < to.size(); ++i) to[i] = static_cast<float>(stored(i) * slope + intercept);
  }
}

struct Element {
  int code;
  int bytes;
  void (*convert)(const std::byte*, std::span<float>, double, double);
};

template <typename Stored>
constexpr Element element(int code) {
  return {code, sizeof(Stored), to_floats<Stored>};
}

constexpr std::array kElements{element<uint8_t>(DT_UINT8),   element<int8_t>(DT_INT8),     element<uint16_t>(DT_UINT16),
                               element<int16_t>(DT_INT16),   element<uint32_t>(DT_UINT32), element<int32_t>(DT_INT32),
                               element<uint64_t>(DT_UINT64), element<int64_t>(DT_INT64),   element<float>(DT_FLOAT32),
                               element<double>(DT_FLOAT64)};

GzipStream open_stream(const File& file, const char* mode) {
  GzipStream stream(::gzdopen(::fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0), mode), ::gzclose);
  if (!stream) {
    fail(ErrorCode::kInternal, "cannot open {}: {}", file.path().string(), std::generic_category().message(errno));
  }
  return stream;
}

template <typename Header>
double millimetres_per_unit(const Header& header) {
  const int unit = XYZT_TO_SPACE(header.xyzt_units);
  if (unit == NIFTI_UNITS_METER) return 1000;
  return unit == NIFTI_UNITS_MICRON ? 0.001 : 1;
}

bool spans_space(const Affine& a) {
  const double determinant =
      a[0] * (a[5] * a[10] - a[6] * a[9]) - a[1] * (a[4] * a[10] - a[6] * a[8]) + a[2] * (a[4] * a[9] - a[5] * a[8]);
  return std::isnormal(determinant) && std::isfinite(a[3] + a[7] + a[11]);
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
  return spans_space(affine) ? std::optional(affine) : std::nullopt;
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

NiftiVolume::NiftiVolume(const File& file) : stream_(nullptr, nullptr) {
  name_ = file.path().string();
  if (file.size() == 0) damaged("{} is empty", name_);
  ::lseek(file.descriptor(), 0, SEEK_SET);
  stream_ = open_stream(file, "rb");
  ::gzbuffer(stream_.get(), 32 << 10);

  static std::once_flag silenced;
  std::call_once(silenced, nifti_set_debug_level, 0);
  std::array<char, sizeof(nifti_1_header)> start{};
  const int found = ::gzread(stream_.get(), start.data(), start.size());
  require_intact();
  const int version = found == std::ssize(start) ? nifti_header_version(start.data(), start.size()) : -1;
  ::gzrewind(stream_.get());
  if (version == 1) {
    read_header<nifti_1_header>(version, file);
  } else if (version == 2) {
    read_header<nifti_2_header>(version, file);
  } else if (std::string_view(start.data(), start.size()).starts_with("version https://git-lfs")) {
    damaged("{} is a Git LFS pointer, not a volume; run git lfs pull", name_);
  } else {
    damaged("{} is not a NIfTI-1 or NIfTI-2 file", name_);
  }
}

template <typename Header>
void NiftiVolume::read_header(int version, const File& file) {
  Header header;
  read_bytes(&header, sizeof(Header));
  swapped_ = header.sizeof_hdr != sizeof(Header);
  if (swapped_) swap_nifti_header(&header, version);
  if (header.magic[1] != '+') refuse("{} is the header of a .hdr and .img pair; save it as one .nii file", name_);

  const int64_t rank = header.dim[0];
  if (rank < 1 || rank > 7 || *std::min_element(header.dim + 1, header.dim + 1 + rank) < 1) {
    damaged("{} has no voxels, or its header is damaged", name_);
  }
  std::array<double, 3> extent{1, 1, 1};
  double channels = 1;
  for (int axis = 0; axis < rank; ++axis) (axis < 3 ? extent[axis] : channels) *= header.dim[axis + 1];
  require_within_limits(name_, extent, channels);
  layout_ = {.channels = static_cast<int64_t>(channels), .reversed = true};
  for (int axis = 0; axis < 3; ++axis) {
    layout_.extent[axis] = static_cast<int64_t>(extent[axis]);
    const double step = std::abs(header.pixdim[axis + 1]);
    spacing_[axis] = std::isnormal(step) ? step * millimetres_per_unit(header) : 1;
  }
  values_left_ = voxels_in(layout_.extent) * layout_.channels;

  const auto* const type = std::ranges::find(kElements, header.datatype, &Element::code);
  if (type == kElements.end()) {
    refuse("{} holds {} voxels; save integers or floats, with any channels along the fourth axis", name_,
           nifti_datatype_string(header.datatype));
  }
  convert_ = type->convert;
  element_bytes_ = type->bytes;
  // Zero or NaN for a slope says that the values are not scaled.
  if (std::isnormal(header.scl_slope)) {
    slope_ = header.scl_slope;
    intercept_ = std::isfinite(header.scl_inter) ? header.scl_inter : 0;
  }

  const double offset = std::fmax(header.vox_offset, sizeof(Header) + kExtenderBytes);
  if (offset + values_left_ * element_bytes_ > file.size() * (compressed() ? kBestCompression : 1)) {
    damaged("{} is truncated: its header claims {} of voxels, and the file has {}", name_,
            format_bytes(values_left_ * element_bytes_), format_bytes(file.size()));
  }
  bytes_before_voxels_ = static_cast<int64_t>(offset) - int64_t{sizeof(Header)};
  affine_ = affine_of(header);
  mask_headers_ = {mask_header_for(header, false), mask_header_for(header, true)};
}

bool NiftiVolume::compressed() const { return ::gzdirect(stream_.get()) == 0; }

void NiftiVolume::require_intact() const {
  int status = Z_OK;
  ::gzerror(stream_.get(), &status);
  if (status == Z_BUF_ERROR) damaged("{} is truncated", name_);
  if (status == Z_DATA_ERROR) damaged("{} is damaged: it does not decompress", name_);
  if (status != Z_OK) fail(ErrorCode::kInternal, "cannot read {}: {}", name_, std::generic_category().message(errno));
}

void NiftiVolume::read_bytes(void* into, int64_t bytes) {
  if (::gzread(stream_.get(), into, bytes) == bytes) return;
  require_intact();
  damaged("{} is truncated", name_);
}

void NiftiVolume::read_next(std::span<float> values) {
  std::array<std::byte, 64 << 10> buffer;
  if (bytes_before_voxels_ > 0) ::gzseek(stream_.get(), std::exchange(bytes_before_voxels_, 0), SEEK_CUR);
  values_left_ -= std::ssize(values);
  while (!values.empty()) {
    const int64_t count = std::min(std::ssize(values), std::ssize(buffer) / element_bytes_);
    read_bytes(buffer.data(), count * element_bytes_);
    if (swapped_ && element_bytes_ > 1) nifti_swap_Nbytes(count, element_bytes_, buffer.data());
    convert_(buffer.data(), values.first(count), slope_, intercept_);
    values = values.subspan(count);
  }
  if (values_left_ > 0) return;
  // gzip's checksum comes after the last voxel.
  ::gzread(stream_.get(), buffer.data(), buffer.size());
  require_intact();
}

std::unique_ptr<MaskWriter> NiftiVolume::mask_writer(File to, const LabelMap& labels) const {
  const LabelValues values = labels.values();
  return std::make_unique<MaskStream>(std::move(to), values, compressed() ? Compression::kGzip : Compression::kNone,
                                      mask_headers_[needs_two_bytes(values) ? 1 : 0]);
}

}  // namespace traind

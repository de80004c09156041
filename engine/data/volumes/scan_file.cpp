#include "engine/data/volumes/scan_file.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/text.h"
#include "engine/data/source.h"

namespace traind {
namespace {

// Deflate cannot do better.
constexpr double kBestCompression = 1032;
// Each takes a pass over the file.
constexpr int64_t kMaxInterleavedChannels = 16;
constexpr int64_t kMaxHeaderBytes = 4 << 20;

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

double as_float(double value) {
  return std::abs(value) <= std::numeric_limits<float>::max() ? static_cast<float>(value) : NAN;
}

}  // namespace

template <typename Stored>
VoxelType voxel_type() {
  SampleType sample = SampleType::kF32;
  if (sizeof(Stored) <= 2) {
    sample = std::is_signed_v<Stored> ? SampleType::kI16 : sizeof(Stored) == 1 ? SampleType::kU8 : SampleType::kU16;
  }
  return {sizeof(Stored), sample, to_floats<Stored>};
}

template VoxelType voxel_type<uint8_t>();
template VoxelType voxel_type<int8_t>();
template VoxelType voxel_type<uint16_t>();
template VoxelType voxel_type<int16_t>();
template VoxelType voxel_type<uint32_t>();
template VoxelType voxel_type<int32_t>();
template VoxelType voxel_type<uint64_t>();
template VoxelType voxel_type<int64_t>();
template VoxelType voxel_type<float>();
template VoxelType voxel_type<double>();

ScanFile::ScanFile(const File& file) : file_(file.share()) { name_ = file.path().string(); }

void ScanFile::detach(std::string name, const Source* source, std::string_view ending) {
  if (source == nullptr) refuse("{} keeps its voxels in another file; {}", name_, conversion_advice(ending));
  if (name.starts_with("./")) name.erase(0, 2);
  const bool is_list = name.starts_with("LIST") || name.find('%') != std::string::npos;
  if (is_list || name.empty() || name.starts_with('.') ||
      name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
    refuse("{} keeps its voxels in {:?}, which is not one file in its own folder; {}", name_, name,
           conversion_advice(ending));
  }
  detached_path_ = file_.path().parent_path() / name;
  try {
    file_ = source->open(detached_path_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    damaged("{} keeps its voxels in {:?}, which is missing", name_, name);
  }
}

void ScanFile::set_voxels(const std::array<double, 3>& extent, double channels, VoxelEncoding encoding) {
  require_within_limits(name_, extent, channels);
  if (encoding.is_interleaved && channels > kMaxInterleavedChannels) {
    refuse("{} has {:.0f} values in each voxel, and the limit is {}; save the channels along a fourth axis, or apart",
           name_, channels, kMaxInterleavedChannels);
  }
  layout_ = {.channels = static_cast<int64_t>(channels), .reversed = true};
  for (int axis = 0; axis < 3; ++axis) layout_.extent[axis] = static_cast<int64_t>(extent[axis]);
  const int64_t bytes = voxels_in(layout_.extent) * layout_.channels * encoding.type.bytes;
  if (encoding.is_at_end) {
    if (encoding.is_compressed)
      damaged("{} has a damaged header: compressed voxels cannot be found from the end", name_);
    encoding.offset = std::max(encoding.offset, file_.size() - bytes);
  }
  const double most = (file_.size() - encoding.offset) * (encoding.is_compressed ? kBestCompression : 1);
  if (static_cast<double>(encoding.skip) + bytes > most) {
    damaged("{} is truncated: its header claims {} of voxels, and {} has {}", name_, format_bytes(bytes),
            detached_path_.empty() ? "the file" : file_.path().filename().string(), format_bytes(file_.size()));
  }
  encoding_ = encoding;
  if (encoding.slope == 1 && encoding.intercept == 0) sample_type_ = encoding.type.sample;
}

void ScanFile::set_affine(const Affine& affine) {
  const Affine& a = affine;
  const double determinant =
      a[0] * (a[5] * a[10] - a[6] * a[9]) - a[1] * (a[4] * a[10] - a[6] * a[8]) + a[2] * (a[4] * a[9] - a[5] * a[8]);
  if (std::isnormal(determinant) && std::isfinite(a[3] + a[7] + a[11])) affine_ = affine;
}

void ScanFile::set_spacing(int axis, double step) {
  const double rounded = std::abs(as_float(step));
  spacing_[axis] = std::isnormal(rounded) ? rounded : 1;
}

void ScanFile::set_place(std::span<const Vector> steps, const Vector& origin, const Vector& signs) {
  const auto length_of = [](const Vector& step) { return std::hypot(step[0], step[1], step[2]); };
  for (int axis = 0; axis < std::ssize(steps); ++axis) set_spacing(axis, length_of(steps[axis]));
  if (steps.size() < 2) return;
  const Vector& a = steps[0];
  const Vector& b = steps[1];
  Vector normal{a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
  for (const double length = length_of(normal); double& part : normal) part /= length;
  const std::array columns{a, b, steps.size() > 2 ? steps[2] : normal, origin};
  Affine affine;
  for (int i = 0; i < 12; ++i) affine[i] = as_float(columns[i % 4][i / 4] * signs[i / 4]);
  set_affine(affine);
}

void ScanFile::start_pass(std::span<std::byte> buffer) {
  stream_.emplace(file_, encoding_.offset, encoding_.is_compressed);
  for (int64_t left = encoding_.skip; left > 0; left -= std::ssize(buffer)) {
    stream_->read(buffer.first(std::min(left, std::ssize(buffer))));
  }
}

void ScanFile::read_next(std::span<float> values) {
  std::array<std::byte, 64 << 10> buffer;
  const int64_t width = encoding_.type.bytes;
  const int64_t together = encoding_.is_interleaved ? layout_.channels : 1;
  const int64_t per_pass = voxels_in(layout_.extent) * layout_.channels / together;
  while (!values.empty()) {
    if (done_ % per_pass == 0) start_pass(buffer);
    const int64_t count =
        std::min({std::ssize(values), std::ssize(buffer) / (width * together), per_pass - done_ % per_pass});
    stream_->read(std::span(buffer).first(count * width * together));
    for (int64_t i = 0; together > 1 && i < count; ++i) {
      std::memmove(&buffer[i * width], &buffer[(i * together + done_ / per_pass % together) * width], width);
    }
    for (int64_t i = 0; encoding_.is_swapped && i < count; ++i) {
      std::ranges::reverse(std::span(buffer).subspan(i * width, width));
    }
    encoding_.type.convert(buffer.data(), values.first(count), encoding_.slope, encoding_.intercept);
    values = values.subspan(count);
    done_ += count;
    // The checksum comes after the last voxel.
    if (done_ % per_pass == 0) stream_->read_some(buffer);
  }
}

HeaderLines::HeaderLines(const File& file) : name_(file.path().string()), stream_(file, 0, false) {}

std::optional<std::string> HeaderLines::next() {
  std::string line;
  while (true) {
    if (unread_.empty()) unread_ = std::span(buffer_).first(stream_.read_some(buffer_));
    if (unread_.empty()) return line.empty() ? std::nullopt : std::optional(line);
    if (++offset_ > kMaxHeaderBytes) refuse("{} has a header of over {}", name_, format_bytes(kMaxHeaderBytes));
    const auto letter = static_cast<char>(unread_.front());
    unread_ = unread_.subspan(1);
    if (letter == '\n') break;
    if (line.size() < kMaxLength) line += letter;
  }
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

std::string stripped(std::string text) { return trimmed(text.erase(0, text.find_first_not_of(" \t"))); }

std::string conversion_advice(std::string_view ending) {
  return fmt::format(R"(save it as one {0} file, as SimpleITK's WriteImage(ReadImage(path), "NAME{0}", True) does)",
                     ending);
}

}  // namespace traind

#include "engine/data/volumes/nrrd.h"

#include <fmt/format.h>
#include <teem/nrrd.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <vector>

#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/dataset.h"
#include "engine/data/volumes/mask_stream.h"

namespace traind {
namespace {

// Teem sees only these. It would open a "data file" itself, past the data roots, and it formats its errors into
// buffers of a fixed size.
constexpr std::array kFieldsRead{nrrdField_type,         nrrdField_dimension,       nrrdField_sizes,
                                 nrrdField_kinds,        nrrdField_spacings,        nrrdField_space,
                                 nrrdField_space_origin, nrrdField_space_dimension, nrrdField_space_directions,
                                 nrrdField_endian,       nrrdField_encoding,        nrrdField_line_skip,
                                 nrrdField_byte_skip};
constexpr size_t kMaxFieldsBytes = 8 << 10;

// Its last line is the cause, after the library's and the function's names.
std::string teem_error() {
  const std::unique_ptr<char, void (*)(void*)> stack(::biffGetDone(NRRD), std::free);
  const std::string text = trimmed(stack.get());
  const size_t cause = text.find(": ", text.rfind('\n') + 1);
  return cause == std::string::npos ? text : text.substr(cause + 2);
}

std::optional<VoxelType> type_of(int code) {
  const std::map<int, VoxelType> types{
      {nrrdTypeUChar, voxel_type<uint8_t>()},   {nrrdTypeChar, voxel_type<int8_t>()},
      {nrrdTypeUShort, voxel_type<uint16_t>()}, {nrrdTypeShort, voxel_type<int16_t>()},
      {nrrdTypeUInt, voxel_type<uint32_t>()},   {nrrdTypeInt, voxel_type<int32_t>()},
      {nrrdTypeULLong, voxel_type<uint64_t>()}, {nrrdTypeLLong, voxel_type<int64_t>()},
      {nrrdTypeFloat, voxel_type<float>()},     {nrrdTypeDouble, voxel_type<double>()}};
  return types.contains(code) ? std::optional(types.at(code)) : std::nullopt;
}

// The same space without time, if it is one of a patient's.
int patient_space(int space) {
  if (space == nrrdSpaceRightAnteriorSuperior || space == nrrdSpaceRightAnteriorSuperiorTime) {
    return nrrdSpaceRightAnteriorSuperior;
  }
  if (space == nrrdSpaceLeftAnteriorSuperior || space == nrrdSpaceLeftAnteriorSuperiorTime) {
    return nrrdSpaceLeftAnteriorSuperior;
  }
  return nrrdSpaceLeftPosteriorSuperior;  // ITK takes any other for this one.
}

// The keys SegmentN_Name and SegmentN_LabelValue, which 3D Slicer writes.
class Segments {
 public:
  void add(std::string_view key, std::string_view value) {
    constexpr std::string_view kPrefix = "Segment";
    const size_t split = key.find('_');
    if (!key.starts_with(kPrefix) || split == std::string_view::npos) return;
    const std::optional<int64_t> index = parse_count(key.substr(kPrefix.size(), split - kPrefix.size()));
    if (!index || *index >= kMaxVoxelClasses) return;
    if (key.substr(split) == "_Name") segments_[*index].name = escaped_utf8(value);
    if (key.substr(split) == "_LabelValue") segments_[*index].value = parse_count(value).value_or(0);
  }

  bool empty() const { return segments_.empty(); }
  std::map<int32_t, std::string> by_value() const {
    std::map<int32_t, std::string> names;
    for (const auto& [index, segment] : segments_) {
      if (segment.value > 0 && segment.value <= kMaxLabelValue && !segment.name.empty()) {
        names.emplace(static_cast<int32_t>(segment.value), segment.name);
      }
    }
    return names;
  }

 private:
  struct Segment {
    std::string name;
    // Before Slicer 4.11, each segment was a layer of ones.
    int64_t value = 1;
  };

  std::map<int64_t, Segment> segments_;
};

}  // namespace

struct NrrdVolume::Header {
  Header(const std::string& fields, const std::string& name) {
    static std::mutex mutex;  // Teem keeps one stack of errors for the process.
    const std::scoped_lock lock(mutex);
    io->skipData = AIR_TRUE;
    if (::nrrdStringRead(nrrd.get(), fields.c_str(), io.get()) != 0) {
      damaged("{} has a damaged header: {}", name, teem_error());
    }
    const std::span all(nrrd->axis, nrrd->dim);
    has_directions = nrrd->spaceDim > 0 && std::ranges::any_of(all, has_direction);
    const auto is_spatial = [&](const NrrdAxisInfo& axis) {
      if (has_directions) return has_direction(axis);
      return axis.kind == nrrdKindUnknown || axis.kind == nrrdKindDomain || axis.kind == nrrdKindSpace;
    };
    const auto first = std::ranges::find_if(all, is_spatial);
    const auto last = std::find_if_not(first, first + std::min<ptrdiff_t>(3, all.end() - first), is_spatial);
    before = {all.begin(), first};
    spatial = {first, last};
    after = {last, all.end()};
    is_scattered = spatial.empty() || (spatial.size() < 3 && std::ranges::any_of(after, is_spatial));
  }

  static bool has_direction(const NrrdAxisInfo& axis) { return std::isfinite(axis.spaceDirection[0]); }

  std::unique_ptr<Nrrd, Nrrd* (*)(Nrrd*)> nrrd{::nrrdNew(), ::nrrdNuke};
  std::unique_ptr<NrrdIoState, NrrdIoState* (*)(NrrdIoState*)> io{::nrrdIoStateNew(), ::nrrdIoStateNix};
  bool has_directions = false;
  // Up to three axes of space, and the axes on either side of them.
  std::span<const NrrdAxisInfo> before;
  std::span<const NrrdAxisInfo> spatial;
  std::span<const NrrdAxisInfo> after;
  // Whether the axes of space are missing, or do not follow each other.
  bool is_scattered = false;
};

NrrdVolume::NrrdVolume(const File& file, const Source* source) : ScanFile(file) {
  HeaderLines lines(file);
  lines.next();
  std::string fields = "NRRD0005\n";
  Segments segments;
  for (std::optional<std::string> line = lines.next(); line != ""; line = lines.next()) {
    if (!line && !detached_path_.empty()) break;
    if (!line) damaged("{} is truncated: its header does not end", name_);
    const size_t colon = line->find(':');
    if (line->starts_with('#') || colon == std::string::npos) continue;
    const std::string key = line->substr(0, colon);
    if (line->compare(colon, 2, ":=") == 0) {
      segments.add(key, std::string_view(*line).substr(colon + 2));
      continue;
    }
    const int field = ::airEnumVal(nrrdField, key.c_str());
    if (field == nrrdField_data_file) detach(stripped(line->substr(colon + 1)), source, ".nrrd");
    if (std::ranges::count(kFieldsRead, field) == 0) continue;
    const auto is_text = [](char letter) { return letter == '\t' || (letter >= ' ' && letter <= '~'); };
    if (line->size() >= HeaderLines::kMaxLength || fields.size() > kMaxFieldsBytes ||
        !std::ranges::all_of(*line, is_text)) {
      damaged("{} has a damaged header, at its field {:?}", name_, ::airEnumStr(nrrdField, field));
    }
    fields += trimmed(*line) + '\n';
  }
  const Header header(fields, name_);
  if (!segments.empty() && !header.before.empty() && header.before.front().size > 1) {
    refuse("{} has its segments in {} layers, which may overlap, and a voxel has one class; export it as a labelmap",
           name_, header.before.front().size);
  }
  read_layout(header, detached_path_.empty() ? lines.offset() : 0);
  read_place(header);
  segments_ = segments.by_value();
}

void NrrdVolume::read_layout(const Header& header, int64_t offset) {
  const NrrdIoState& io = *header.io;
  const std::optional<VoxelType> type = type_of(header.nrrd->type);
  if (!type) refuse("{} holds blocks; save integers or floats", name_);
  if (io.encoding != nrrdEncodingRaw && io.encoding != nrrdEncodingGzip) {
    refuse("{} has the encoding {}, and not raw or gzip; {}", name_, io.encoding->name, conversion_advice(".nrrd"));
  }
  if (io.lineSkip != 0 || io.byteSkip < -1) {
    refuse("{} has other data around its voxels; {}", name_, conversion_advice(".nrrd"));
  }
  const auto values_along = [](std::span<const NrrdAxisInfo> axes) {
    double count = 1;
    for (const NrrdAxisInfo& axis : axes) count *= static_cast<double>(axis.size);
    return count;
  };
  const double interleaved = values_along(header.before);
  const double planar = values_along(header.after);
  if (header.is_scattered || (interleaved > 1 && planar > 1)) {
    refuse("{} must have its axes of space together, and any channels either before or after them", name_);
  }
  std::array<double, 3> extent{1, 1, 1};
  for (size_t axis = 0; axis < header.spatial.size(); ++axis)
    extent[axis] = values_along(header.spatial.subspan(axis, 1));
  set_voxels(extent, interleaved * planar,
             {.type = *type,
              .offset = offset,
              .skip = std::max<int64_t>(io.byteSkip, 0),
              .is_at_end = io.byteSkip == -1,
              .is_compressed = io.encoding == nrrdEncodingGzip,
              .is_swapped = io.endian == (kIsLittleEndian ? airEndianBig : airEndianLittle),
              .is_interleaved = interleaved > 1});
}

// A mask gets only the fields that place the volume: the others may identify a patient.
void NrrdVolume::read_place(const Header& header) {
  const size_t rank = header.spatial.size();
  mask_fields_ =
      fmt::format("dimension: {}\nsizes: {}\nkinds: {}\n", rank, fmt::join(std::span(layout_.extent).first(rank), " "),
                  fmt::join(std::vector<std::string_view>(rank, "domain"), " "));
  if (!header.has_directions) {
    mask_fields_ += "spacings:";
    for (int axis = 0; const NrrdAxisInfo& info : header.spatial) {
      set_spacing(axis++, info.spacing);
      mask_fields_ += fmt::format(" {}", std::isfinite(info.spacing) ? info.spacing : 1);
    }
    mask_fields_ += '\n';
    return;
  }

  const size_t coordinates = std::min<size_t>(header.nrrd->spaceDim, 3);
  const auto vector_of = [&](const double* parts) {
    Vector vector{};
    if (std::isfinite(parts[0])) std::copy_n(parts, coordinates, vector.begin());
    return vector;
  };
  const auto text_of = [&](const Vector& vector) {
    return fmt::format("({})", fmt::join(std::span(vector).first(coordinates), ","));
  };
  const int space = patient_space(header.nrrd->space);
  mask_fields_ += coordinates == 3 ? fmt::format("space: {}\n", ::airEnumStr(nrrdSpace, space))
                                   : fmt::format("space dimension: {}\n", coordinates);
  mask_fields_ += "space directions:";
  std::vector<Vector> steps;
  for (const NrrdAxisInfo& axis : header.spatial) {
    steps.push_back(vector_of(axis.spaceDirection));
    mask_fields_ += ' ' + text_of(steps.back());
  }
  const Vector origin = vector_of(header.nrrd->spaceOrigin);
  mask_fields_ += fmt::format("\nspace origin: {}\n", text_of(origin));
  set_place(
      steps, origin,
      {space == nrrdSpaceRightAnteriorSuperior ? 1.0 : -1.0, space == nrrdSpaceLeftPosteriorSuperior ? -1.0 : 1.0, 1});
}

std::unique_ptr<MaskWriter> NrrdVolume::mask_writer(File to, const LabelMap& labels) const {
  const LabelValues values = labels.values();
  const std::string header = fmt::format("NRRD0004\ntype: unsigned {}\n{}endian: {}\nencoding: {}\n\n",
                                         needs_two_bytes(values) ? "short" : "char", mask_fields_,
                                         kIsLittleEndian ? "little" : "big", compressed() ? "gzip" : "raw");
  to.write(std::as_bytes(std::span(header)));
  return std::make_unique<MaskStream>(std::move(to), values, compressed() ? Compression::kGzip : Compression::kNone);
}

}  // namespace traind

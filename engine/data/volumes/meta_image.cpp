#include "engine/data/volumes/meta_image.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <sstream>
#include <vector>

#include "engine/data/volumes/mask_stream.h"

// The format's only packaged library is ITK, which would bring HDF5, GDCM and more along, so its header is read here.

namespace traind {
namespace {

constexpr int kMaxRank = 7;
constexpr double kLargestCount = 0x1p53;

constexpr std::array<std::string_view, 13> kKeysRead{
    "NDims",          "DimSize",         "ElementType", "ElementNumberOfChannels", "ElementSpacing", "ElementSize",
    "Offset",         "TransformMatrix", "BinaryData",  "BinaryDataByteOrderMSB",  "CompressedData", "HeaderSize",
    "ElementDataFile"};

// A header that was edited on Windows may start with a byte order mark.
std::string_view without_mark(std::string_view text) { return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0); }

std::string_view usual_key(std::string_view key) {
  if (key == "Position" || key == "Origin") return "Offset";
  if (key == "Rotation" || key == "Orientation") return "TransformMatrix";
  return key == "ElementByteOrderMSB" ? "BinaryDataByteOrderMSB" : key;
}

// The format's long has 32 bits.
std::optional<VoxelType> type_of(std::string_view name) {
  const std::map<std::string_view, VoxelType> types{
      {"MET_UCHAR", voxel_type<uint8_t>()},       {"MET_CHAR", voxel_type<int8_t>()},
      {"MET_USHORT", voxel_type<uint16_t>()},     {"MET_SHORT", voxel_type<int16_t>()},
      {"MET_UINT", voxel_type<uint32_t>()},       {"MET_INT", voxel_type<int32_t>()},
      {"MET_ULONG", voxel_type<uint32_t>()},      {"MET_LONG", voxel_type<int32_t>()},
      {"MET_ULONG_LONG", voxel_type<uint64_t>()}, {"MET_LONG_LONG", voxel_type<int64_t>()},
      {"MET_FLOAT", voxel_type<float>()},         {"MET_DOUBLE", voxel_type<double>()}};
  if (name.ends_with("_ARRAY")) name.remove_suffix(std::string_view("_ARRAY").size());
  return types.contains(name) ? std::optional(types.at(name)) : std::nullopt;
}

std::string compressed_header(const std::string& fields, int64_t bytes) {
  return fmt::format("{}CompressedData = True\nCompressedDataSize = {:012}\nElementDataFile = LOCAL\n", fields, bytes);
}

// ITK needs the size of compressed voxels in the header, so that is written again at the end.
class CompressedMask final : public MaskWriter {
 public:
  // `to` holds the header.
  CompressedMask(File to, LabelValues values, std::string fields)
      : fields_(std::move(fields)),
        file_(to.share()),
        header_bytes_(to.size()),
        stream_(std::move(to), std::move(values), Compression::kZlib) {}

  void write(std::span<const float> classes) override { stream_.write(classes); }
  void finish() override {
    stream_.finish();
    const std::string header = compressed_header(fields_, file_.size() - header_bytes_);
    file_.write_at(0, std::as_bytes(std::span(header)));
  }

 private:
  const std::string fields_;
  File file_;
  const int64_t header_bytes_;
  MaskStream stream_;
};

}  // namespace

// The lines "Key = Value", of which ElementDataFile is the last.
class MetaImageVolume::Header {
 public:
  Header(HeaderLines& lines, const std::string& name) : name_(name) {
    while (!has("ElementDataFile")) {
      const std::optional<std::string> line = lines.next();
      if (!line) damaged("{} is truncated: its header has no ElementDataFile", name);
      const size_t equals = line->find('=');
      const auto* const key = std::ranges::find(kKeysRead, usual_key(without_mark(stripped(line->substr(0, equals)))));
      if (equals == std::string::npos || key == kKeysRead.end()) continue;
      values_[*key] = stripped(line->substr(equals + 1));
      if (line->size() >= HeaderLines::kMaxLength) refuse_key(*key);
    }
  }

  bool has(std::string_view key) const { return values_.contains(key); }
  std::string text(std::string_view key) const { return has(key) ? values_.at(key) : ""; }
  bool flag(std::string_view key) const { return text(key).find_first_of("Tt1") == 0; }

  std::vector<double> numbers(std::string_view key, size_t count) const {
    std::istringstream words(text(key));
    std::vector<double> found(count);
    for (double& number : found) {
      if (!(words >> number)) refuse_key(key);
    }
    return found;
  }

  std::vector<double> counts(std::string_view key, size_t count, double least = 1, double most = kLargestCount) const {
    std::vector<double> found = numbers(key, count);
    for (const double number : found) {
      if (number < least || number > most || number != std::floor(number)) refuse_key(key);
    }
    return found;
  }

 private:
  [[noreturn]] void refuse_key(std::string_view key) const {
    damaged("{} has a damaged header: {} is {}", name_, key, has(key) ? fmt::format("{:?}", text(key)) : "missing");
  }

  const std::string name_;
  std::map<std::string_view, std::string> values_;
};

bool MetaImageVolume::is_start(std::string_view start) {
  start = without_mark(start);
  if (start.empty() || std::isalpha(static_cast<unsigned char>(start.front())) == 0) return false;
  return start.find("ObjectType") != std::string_view::npos || start.find("NDims") != std::string_view::npos;
}

MetaImageVolume::MetaImageVolume(const File& file, const Source* source) : ScanFile(file) {
  HeaderLines lines(file);
  const Header header(lines, name_);
  const auto rank = static_cast<size_t>(header.counts("NDims", 1, 1, kMaxRank).front());
  const std::string voxels = header.text("ElementDataFile");
  const bool is_local = ::strcasecmp(voxels.c_str(), "LOCAL") == 0;
  if (!is_local) detach(voxels, source, ".mha");
  read_layout(header, rank, is_local ? lines.offset() : 0);
  read_place(header, rank);
}

void MetaImageVolume::read_layout(const Header& header, size_t rank, int64_t offset) {
  const std::optional<VoxelType> type = type_of(header.text("ElementType"));
  if (!type) refuse("{} has the ElementType {:?}; save integers or floats", name_, header.text("ElementType"));
  if (header.has("BinaryData") && !header.flag("BinaryData")) {
    refuse("{} has its voxels as text; {}", name_, conversion_advice(".mha"));
  }
  std::array<double, 3> extent{1, 1, 1};
  double planar = 1;
  for (size_t axis = 0; const double side : header.counts("DimSize", rank)) {
    (axis < 3 ? extent[axis] : planar) *= side;
    ++axis;
  }
  const double interleaved =
      header.has("ElementNumberOfChannels") ? header.counts("ElementNumberOfChannels", 1).front() : 1;
  if (interleaved > 1 && planar > 1) {
    refuse("{} has several values in each voxel and a fourth axis too; keep its channels in one of these", name_);
  }
  const double header_size = header.has("HeaderSize") ? header.counts("HeaderSize", 1, -1).front() : 0;
  set_voxels(extent, interleaved * planar,
             {.type = *type,
              .offset = header_size > 0 ? static_cast<int64_t>(header_size) : offset,
              .is_at_end = header_size < 0,
              .is_compressed = header.flag("CompressedData"),
              .is_swapped = header.flag("BinaryDataByteOrderMSB") == kIsLittleEndian,
              .is_interleaved = interleaved > 1});
}

// A mask gets only the fields that place the volume: the others may identify a patient.
void MetaImageVolume::read_place(const Header& header, size_t rank) {
  const size_t axes = std::min<size_t>(rank, 3);
  const std::string_view spacing_key = header.has("ElementSpacing") ? "ElementSpacing" : "ElementSize";
  const std::vector spacing = header.has(spacing_key) ? header.numbers(spacing_key, axes) : std::vector(axes, 1.0);
  Vector origin{};
  if (header.has("Offset")) std::ranges::copy(header.numbers("Offset", axes), origin.begin());

  // Each row is the direction of an axis.
  std::vector<double> matrix(rank * rank);
  for (size_t axis = 0; axis < rank; ++axis) matrix[axis * rank + axis] = 1;
  if (header.has("TransformMatrix")) matrix = header.numbers("TransformMatrix", rank * rank);
  std::vector<double> directions;
  std::vector<Vector> steps(axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    for (size_t part = 0; part < axes; ++part) {
      directions.push_back(matrix[axis * rank + part]);
      steps[axis][part] = directions.back() * spacing[axis];
    }
  }
  set_place(steps, origin, {-1, -1, 1});
  for (size_t axis = 0; axis < axes; ++axis) set_spacing(static_cast<int>(axis), spacing[axis]);
  mask_fields_ = fmt::format("NDims = {}\nTransformMatrix = {}\nOffset = {}\nElementSpacing = {}\nDimSize = {}\n", axes,
                             fmt::join(directions, " "), fmt::join(std::span(origin).first(axes), " "),
                             fmt::join(spacing, " "), fmt::join(std::span(layout_.extent).first(axes), " "));
}

std::unique_ptr<MaskWriter> MetaImageVolume::mask_writer(File to, const LabelMap& labels) const {
  const LabelValues values = labels.values();
  const std::string fields = fmt::format(
      "ObjectType = Image\n{}ElementType = {}\nBinaryData = True\nBinaryDataByteOrderMSB = {}\n", mask_fields_,
      needs_two_bytes(values) ? "MET_USHORT" : "MET_UCHAR", kIsLittleEndian ? "False" : "True");
  if (!compressed()) {
    return std::make_unique<MaskStream>(std::move(to), values, Compression::kNone,
                                        fields + "CompressedData = False\nElementDataFile = LOCAL\n");
  }
  const std::string header = compressed_header(fields, 0);
  to.write(std::as_bytes(std::span(header)));
  return std::make_unique<CompressedMask>(std::move(to), values, fields);
}

}  // namespace traind

#include "engine/checkpoint/safetensors.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr std::string_view kMetadataKey = "__metadata__";

struct BFloat16 {
  uint16_t bits;
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename Stored>
void read_floats(const File& file, int64_t offset, std::span<float> into) {
  if constexpr (std::is_same_v<Stored, float>) return file.read_at(offset, std::as_writable_bytes(into));
  std::array<Stored, 8192> buffer;
  while (!into.empty()) {
    const std::span part = std::span(buffer).first(std::min(buffer.size(), into.size()));
    file.read_at(offset, std::as_writable_bytes(part));
    std::ranges::transform(part, into.begin(), [](Stored value) { return static_cast<float>(value); });
    offset += part.size_bytes();
    into = into.subspan(part.size());
  }
}

struct StoredType {
  std::string_view name;
  int64_t size;
  void (*read)(const File&, int64_t, std::span<float>);
};

// In the order of SafetensorsWriter::Type.
constexpr std::array<StoredType, 13> kStoredTypes{{{"I64", 8, read_floats<int64_t>},
                                                   {"U64", 8, read_floats<uint64_t>},
                                                   {"F64", 8, read_floats<double>},
                                                   {"F32", 4, read_floats<float>},
                                                   {"I32", 4, read_floats<int32_t>},
                                                   {"U32", 4, read_floats<uint32_t>},
                                                   {"F16", 2, read_floats<_Float16>},
                                                   {"BF16", 2, read_floats<BFloat16>},
                                                   {"I16", 2, read_floats<int16_t>},
                                                   {"U16", 2, read_floats<uint16_t>},
                                                   {"I8", 1, read_floats<int8_t>},
                                                   {"U8", 1, read_floats<uint8_t>},
                                                   {"BOOL", 1, read_floats<uint8_t>}}};

const StoredType* find_type(std::string_view name) { return std::ranges::find(kStoredTypes, name, &StoredType::name); }
const StoredType& stored_type(SafetensorsWriter::Type type) { return kStoredTypes[static_cast<size_t>(type)]; }
int64_t bytes_of(const SafetensorsWriter::Tensor& tensor) {
  return tensor.shape.count() * stored_type(tensor.type).size;
}

Dims parse_extents(const Json& list) {
  Dims extents;
  for (const Json& extent : list.get_ref<const Json::array_t&>()) {
    if (!extent.is_number_unsigned() || extent.get<int64_t>() < 0) refuse("a shape or an offset is not a whole number");
    extents.push_back(extent.get<int64_t>());
  }
  return extents;
}

}  // namespace

SafetensorsReader::SafetensorsReader(File file) : file_(std::move(file)) {
  const int64_t room = file_.size() - kLengthBytes;
  uint64_t length = 0;
  if (room > 0) file_.read_at(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > static_cast<uint64_t>(std::min(room, kMaxHeaderBytes))) {
    refuse("{} ({}) is not a safetensors file, or is truncated; convert PyTorch's .pt files with safetensors.torch",
           path().string(), format_bytes(file_.size()));
  }
  std::string header(length, '\0');
  file_.read_at(kLengthBytes, std::as_writable_bytes(std::span(header)));
  try {
    parse(header, kLengthBytes + std::ssize(header));
  } catch (const Json::exception&) {
    refuse("{} is not a safetensors file: its header is malformed", path().string());
  } catch (const Error& error) {
    refuse("cannot read {}: {}", path().string(), error.what());
  }
}

void SafetensorsReader::parse(const std::string& header, int64_t data_offset) {
  const int64_t data_bytes = file_.size() - data_offset;
  const Json entries = Json::parse(header);
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const auto& [name, entry] : entries.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      if (!entry.is_null()) metadata_ = entry.get<Metadata>();
      continue;
    }
    Tensor tensor{entry.at("dtype").get<std::string>(), parse_extents(entry.at("shape"))};
    const StoredType* type = find_type(tensor.dtype);
    if (type == kStoredTypes.end()) {
      refuse("{} has the dtype {}, which is not read; save it as F32", name, tensor.dtype);
    }
    const Dims range = parse_extents(entry.at("data_offsets"));
    if (range.rank() != 2 || range[1] - range[0] != tensor.shape.count() * type->size) {
      refuse("the offsets {} of {} do not fit its shape {}", to_string(range), name, to_string(tensor.shape));
    }
    if (range[1] > data_bytes) refuse("it is truncated: {} lies past its end", name);
    tensor.offsets = {data_offset + range[0]};
    ranges.emplace_back(range[0], range[1]);
    tensors_.emplace(name, std::move(tensor));
  }
  std::ranges::sort(ranges);
  ranges.emplace_back(data_bytes, data_bytes);
  int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered) refuse("its tensors overlap or leave a gap, at byte {}", data_offset + covered);
    covered = end;
  }
}

void SafetensorsReader::rename(const std::map<std::string, std::vector<std::string>>& sources) {
  std::map<std::string, Tensor> renamed;
  for (const auto& [name, parts] : sources) {
    for (const std::string& part : parts) {
      if (!tensors_.contains(part)) refuse("it lacks {}", part);
    }
    const Tensor& first = tensors_.at(parts.front());
    Tensor& joined = renamed[name] = first;
    for (const std::string& part : std::span(parts).subspan(1)) {
      const Tensor& next = tensors_.at(part);
      if (next.dtype != first.dtype || next.shape != first.shape || first.shape.rank() == 0) {
        refuse("its {} and {} must have one dtype and one shape", parts.front(), part);
      }
      joined.shape[0] += next.shape[0];
      joined.offsets.insert(joined.offsets.end(), next.offsets.begin(), next.offsets.end());
    }
  }
  tensors_ = std::move(renamed);
}

std::vector<float> SafetensorsReader::read(const std::string& name, const Shape& shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end() || found->second.shape != shape) {
    refuse("{} has no tensor {} of shape {}", path().string(), name, to_string(shape));
  }
  std::vector<float> values(shape.count());
  const std::vector<int64_t>& offsets = found->second.offsets;
  const size_t each = values.size() / offsets.size();
  for (size_t part = 0; part < offsets.size(); ++part) {
    find_type(found->second.dtype)->read(file_, offsets[part], std::span(values).subspan(part * each, each));
  }
  return values;
}

std::string SafetensorsReader::read_bytes(const std::string& name) const {
  const Tensor& tensor = tensors_.at(name);
  std::string bytes(tensor.shape.count() * find_type(tensor.dtype)->size, '\0');
  const size_t each = bytes.size() / tensor.offsets.size();
  for (size_t part = 0; part < tensor.offsets.size(); ++part) {
    file_.read_at(tensor.offsets[part], std::as_writable_bytes(std::span(bytes).subspan(part * each, each)));
  }
  return bytes;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> tensors,
                                     const Metadata& metadata)
    : file_(File::open(path, O_WRONLY | O_CREAT | O_EXCL)),
      tensors_(std::move(tensors)),
      hash_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (XXH3_64bits_reset(hash_.get()) != XXH_OK) throw std::bad_alloc();
  Json entries = Json::object();
  if (!metadata.empty()) entries[std::string(kMetadataKey)] = metadata;
  int64_t offset = 0;
  for (const Tensor& tensor : tensors_) {
    entries[tensor.name] = {{"dtype", stored_type(tensor.type).name},
                            {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                            {"data_offsets", {offset, offset + bytes_of(tensor)}}};
    offset += bytes_of(tensor);
  }
  std::string header = entries.dump();
  header.append(-header.size() % kLengthBytes, ' ');
  const uint64_t length = header.size();
  append(std::as_bytes(std::span(&length, 1)));
  append(std::as_bytes(std::span(header)));
}

SafetensorsWriter::Type SafetensorsWriter::type_named(std::string_view dtype) {
  const StoredType* type = find_type(dtype);
  if (type == kStoredTypes.end()) refuse("the dtype {} cannot be written", dtype);
  return static_cast<Type>(type - kStoredTypes.begin());
}

void SafetensorsWriter::write(Type type, std::span<const std::byte> bytes) {
  if (next_ == tensors_.size() || tensors_[next_].type != type || bytes_of(tensors_[next_]) != std::ssize(bytes)) {
    fail(ErrorCode::kInternal, "tensor {} of {} is not the one that was announced", next_, file_.path().string());
  }
  append(bytes);
  ++next_;
}

void SafetensorsWriter::append(std::span<const std::byte> bytes) {
  XXH3_64bits_update(hash_.get(), bytes.data(), bytes.size());
  file_.write(bytes);
}

SafetensorsWriter::Written SafetensorsWriter::finish() {
  if (next_ != tensors_.size()) fail(ErrorCode::kInternal, "{} lacks {}", file_.path().string(), tensors_[next_].name);
  file_.sync();
  return {file_.size(), XXH3_64bits_digest(hash_.get())};
}

}  // namespace traind

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "engine/tensor/type.h"

struct XXH3_state_s;

namespace traind {

using Metadata = std::map<std::string, std::string>;

// Holds a safetensors file's header, and reads tensors as they are asked for. Thread-safe.
class SafetensorsReader {
 public:
  struct Tensor {
    std::string dtype;
    Shape shape;
    // Where each of its equal parts starts, in bytes from the start of the file. Only rename() gives it several.
    std::vector<int64_t> offsets;
  };

  // Refuses a header that disagrees with the file, and a dtype that is no plain number.
  explicit SafetensorsReader(File file);

  const std::filesystem::path& path() const { return file_.path(); }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  // Replaces tensors() by the keys of `sources`. Each is its sources joined along their first axis. Refuses sources
  // that are missing, or differ in shape or dtype. Call it before the reader is shared.
  void rename(const std::map<std::string, std::vector<std::string>>& sources);

  // Converts to float. Refuses a name that the file lacks, or has with another shape.
  std::vector<float> read(const std::string& name, const Shape& shape) const;
  // Returns the tensor's bytes unconverted. The name must be among tensors().
  std::string read_bytes(const std::string& name) const;

 private:
  void parse(const std::string& header, int64_t data_offset);

  File file_;
  Metadata metadata_;
  std::map<std::string, Tensor> tensors_;
};

// Streams tensors into a new file, and holds none of them. The same arguments give the same bytes.
// After a failure the partial file is the caller's to remove.
class SafetensorsWriter {
 public:
  // From the widest to the narrowest.
  enum class Type { kI64, kU64, kF64, kF32, kI32, kU32, kF16, kBF16, kI16, kU16, kI8, kU8, kBool };
  struct Tensor {
    std::string name;
    Type type = Type::kF32;
    Shape shape;
  };
  struct Written {
    int64_t bytes = 0;
    uint64_t xxh3 = 0;
  };

  // `tensors` lists what will be written, in order. If it is sorted by Type, every tensor is aligned in the file.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> tensors, const Metadata& metadata);

  // Refuses a dtype that SafetensorsReader does not take.
  static Type type_named(std::string_view dtype);

  // Writes the whole of the next tensor in the list.
  void write(Type type, std::span<const std::byte> bytes);
  void write(std::span<const float> values) { write(Type::kF32, std::as_bytes(values)); }
  void write(std::span<const int64_t> values) { write(Type::kI64, std::as_bytes(values)); }

  // Syncs the file, once every tensor has been written.
  Written finish();

 private:
  void append(std::span<const std::byte> bytes);

  File file_;
  std::vector<Tensor> tensors_;
  size_t next_ = 0;
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> hash_;
};

}  // namespace traind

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
    // From the start of the file.
    int64_t offset = 0;
  };

  // Refuses a header that disagrees with the file, and any dtype but F32, F64, F16, BF16 and I64.
  explicit SafetensorsReader(File file);

  const std::filesystem::path& path() const { return file_.path(); }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  // Converts to float. Refuses a name that the file lacks, or has with another shape.
  std::vector<float> read(const std::string& name, const Shape& shape) const;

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
  enum class Type { kF32, kI64 };
  struct Tensor {
    std::string name;
    Type type = Type::kF32;
    Shape shape;
  };
  struct Written {
    int64_t bytes = 0;
    uint64_t xxh3 = 0;
  };

  // `tensors` lists what will be written, in order. With the I64 ones first, every tensor is aligned.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<Tensor> tensors, const Metadata& metadata);

  // The whole of the next tensor.
  void write(std::span<const float> values) { write_tensor(Type::kF32, std::as_bytes(values)); }
  void write(std::span<const int64_t> values) { write_tensor(Type::kI64, std::as_bytes(values)); }

  // Syncs the file, once every tensor has been written.
  Written finish();

 private:
  void write_tensor(Type type, std::span<const std::byte> bytes);
  void append(std::span<const std::byte> bytes);

  File file_;
  std::vector<Tensor> tensors_;
  size_t next_ = 0;
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> hash_;
};

}  // namespace traind

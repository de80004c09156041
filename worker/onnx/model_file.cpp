#include "worker/onnx/model_file.h"

#include <fmt/format.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace traind::onnx {
namespace {

// Protobuf's limit for one message.
constexpr int64_t kMostFileBytes = INT32_MAX;
constexpr int kMostNodes = 100'000;
constexpr int64_t kBlockBytes = 64 << 10;

// Calls visit(an element of that type), unless the type is not supported.
template <typename Visit>
bool with_type(int64_t type, Visit visit) {
  switch (type) {
    case pb::TensorProto::FLOAT: return visit(float{}), true;
    case pb::TensorProto::DOUBLE: return visit(double{}), true;
    case pb::TensorProto::INT64: return visit(int64_t{}), true;
    case pb::TensorProto::INT32: return visit(int32_t{}), true;
    case pb::TensorProto::INT16: return visit(int16_t{}), true;
    case pb::TensorProto::INT8: return visit(int8_t{}), true;
    case pb::TensorProto::UINT8:
    case pb::TensorProto::BOOL: return visit(uint8_t{}), true;
    default: return false;
  }
}

[[noreturn]] void refuse_type(const pb::TensorProto& tensor) {
  refuse("the tensor {:?} is of type {}, which is not supported; export the model in float32", tensor.name(),
         pb::TensorProto::DataType_Name(tensor.data_type()));
}

// A type that can be stored, if not computed with.
struct StoredType {
  int type;
  std::string_view dtype;
  int64_t size;
};

const StoredType& stored_type(const pb::TensorProto& tensor) {
  using T = pb::TensorProto;
  static constexpr StoredType kTypes[] = {{T::FLOAT, "F32", 4},     {T::DOUBLE, "F64", 8}, {T::FLOAT16, "F16", 2},
                                          {T::BFLOAT16, "BF16", 2}, {T::INT64, "I64", 8},  {T::INT32, "I32", 4},
                                          {T::INT16, "I16", 2},     {T::INT8, "I8", 1},    {T::UINT64, "U64", 8},
                                          {T::UINT32, "U32", 4},    {T::UINT16, "U16", 2}, {T::UINT8, "U8", 1},
                                          {T::BOOL, "BOOL", 1}};
  const StoredType* found = std::ranges::find(kTypes, tensor.data_type(), &StoredType::type);
  if (found == std::end(kTypes)) refuse_type(tensor);
  return *found;
}

int64_t size_of_elements(const pb::TensorProto& tensor) { return stored_type(tensor).size * shape_of(tensor).count(); }

[[noreturn]] void refuse_data(const pb::TensorProto& tensor) {
  refuse("the data of the tensor {:?} does not fit its shape, {}", tensor.name(), to_string(shape_of(tensor)));
}

// Each node's index, by the values that it makes. Inputs and initialisers have -1.
std::unordered_map<std::string, int> find_makers(const pb::GraphProto& graph) {
  std::unordered_map<std::string, int> makers;
  const auto add = [&](const std::string& name, int maker) {
    if (!name.empty() && !makers.emplace(name, maker).second) refuse("the graph has two values named {:?}", name);
  };
  for (const pb::TensorProto& tensor : graph.initializer()) add(tensor.name(), -1);
  for (const pb::ValueInfoProto& input : graph.input()) makers.emplace(input.name(), -1);
  for (int index = 0; index < graph.node_size(); ++index) {
    for (const std::string& output : graph.node(index).output()) add(output, index);
  }
  return makers;
}

// Adjacency lists: for each node, the indices of the nodes that it is connected to.
using AdjacencyLists = std::vector<std::vector<int>>;

// The file's order, but for a node that is needed earlier, which comes just before its first reader. The order decides
// how long tensors live, and which layer is the last.
std::vector<int> running_order(const pb::GraphProto& graph, const AdjacencyLists& sources) {
  enum Progress { kUnseen, kWaiting, kPlaced };
  std::vector<Progress> progress(sources.size(), kUnseen);
  std::vector<size_t> sources_seen(sources.size());
  std::vector<int> order;
  for (int first = 0; first < std::ssize(sources); ++first) {
    if (progress[first] == kPlaced) continue;
    for (std::vector<int> path{first}; !path.empty();) {
      const int index = path.back();
      progress[index] = kWaiting;
      if (sources_seen[index] == sources[index].size()) {
        progress[index] = kPlaced;
        order.push_back(index);
        path.pop_back();
        continue;
      }
      const int source = sources[index][sources_seen[index]++];
      if (progress[source] == kWaiting) {
        refuse("the graph has a cycle: node {:?} ({}) depends on its own result", name_of(graph.node(source)),
               graph.node(source).op_type());
      }
      if (progress[source] == kUnseen) path.push_back(source);
    }
  }
  return order;
}

// Protobuf takes a failed read for the file's end, so the failure is kept and thrown afterwards.
bool parse(const File& file, pb::ModelProto& model) {
  struct Input : google::protobuf::io::CopyingInputStream {
    explicit Input(const File& file) : file(file) {}

    int Read(void* into, int wanted) override try {
      const auto count = static_cast<int>(std::min<int64_t>(wanted, file.size() - offset));
      file.read_at(offset, std::span(static_cast<std::byte*>(into), count));
      offset += count;
      return count;
    } catch (...) {
      error = std::current_exception();
      return -1;
    }

    const File& file;
    int64_t offset = 0;
    std::exception_ptr error;
  } input(file);
  google::protobuf::io::CopyingInputStreamAdaptor stream(&input, kBlockBytes);
  const bool is_parsed = model.ParseFromZeroCopyStream(&stream);
  if (input.error) std::rethrow_exception(input.error);
  return is_parsed;
}

}  // namespace

std::optional<Element> element_of(int64_t type) {
  std::optional<Element> element;
  with_type(type, [&](auto one) { element = std::is_integral_v<decltype(one)> ? Element::kInteger : Element::kFloat; });
  return type == pb::TensorProto::BOOL ? Element::kBoolean : element;
}

ModelFile::ModelFile(DataRoots roots, std::filesystem::path path) : roots_(std::move(roots)), path_(std::move(path)) {
  const File file = roots_.open(path_);
  if (file.size() > kMostFileBytes) {
    refuse("it has {}, and an ONNX file can have at most 2 GiB; export it with external data",
           format_bytes(file.size()));
  }
  if (!parse(file, proto_) || !proto_.has_graph() || proto_.opset_import().empty()) {
    refuse("it is not an ONNX model, or it is truncated after {} bytes; export it again", file.size());
  }
  int64_t nodes = 0;
  for_each_graph(*proto_.mutable_graph(), [&](const pb::GraphProto& graph) { nodes += graph.node_size(); });
  if (nodes > kMostNodes) refuse("the graph has {} nodes, and the limit is {}", nodes, kMostNodes);
}

std::pair<File, int64_t> ModelFile::open_external(const pb::TensorProto& tensor) const {
  std::map<std::string, std::string> place{{"offset", "0"}};
  for (const pb::StringStringEntryProto& entry : tensor.external_data()) place[entry.key()] = entry.value();
  File file = roots_.open(path_.parent_path() / place["location"]);
  const int64_t size = size_of_elements(tensor);
  const std::optional<int64_t> offset = parse_count(place["offset"]);
  if (!offset || size > file.size() - *offset || (place.contains("length") && parse_count(place["length"]) != size)) {
    refuse("{} lacks the {} bytes of the tensor {:?} at offset {}; it is truncated, or from another export",
           file.path().string(), size, tensor.name(), place["offset"]);
  }
  return {std::move(file), *offset};
}

std::string ModelFile::bytes(const pb::TensorProto& tensor) const {
  if (tensor.data_location() != pb::TensorProto::EXTERNAL) return tensor.raw_data();
  const auto [file, offset] = open_external(tensor);
  std::string data(size_of_elements(tensor), '\0');
  file.read_at(offset, std::as_writable_bytes(std::span(data)));
  return data;
}

// A typed field may be wider than its elements, which are then its low bytes.
std::string ModelFile::packed_bytes(const pb::TensorProto& tensor) const {
  std::string data = bytes(tensor);
  const auto append = [&, size = stored_type(tensor).size](const auto& field) {
    for (const auto element : field)
      data.append(reinterpret_cast<const char*>(&element), std::min<size_t>(size, sizeof element));
  };
  append(tensor.float_data());
  append(tensor.double_data());
  append(tensor.int32_data());
  append(tensor.int64_data());
  append(tensor.uint64_data());
  if (std::ssize(data) != size_of_elements(tensor)) refuse_data(tensor);
  return data;
}

template <typename Number>
std::vector<Number> ModelFile::elements(const pb::TensorProto& tensor) const {
  if (!element_of(tensor.data_type())) refuse_type(tensor);
  const int64_t size = size_of_elements(tensor);
  std::vector<Number> numbers;
  const auto append = [&](const auto& field) { numbers.insert(numbers.end(), field.begin(), field.end()); };
  // A block at a time, as the memory plan has room for only one copy of a tensor.
  const auto append_blocks = [&](const auto& read) {
    numbers.reserve(shape_of(tensor).count());
    with_type(tensor.data_type(), [&]<typename Stored>(Stored) {
      std::vector<Stored> block;
      for (int64_t at = 0; at < size; at += kBlockBytes) {
        block.resize(std::min(kBlockBytes, size - at) / sizeof(Stored));
        read(at, std::as_writable_bytes(std::span(block)));
        append(block);
      }
    });
  };
  if (tensor.data_location() == pb::TensorProto::EXTERNAL) {
    const std::pair<File, int64_t> place = open_external(tensor);
    append_blocks([&](int64_t at, std::span<std::byte> into) { place.first.read_at(place.second + at, into); });
  } else if (const std::string& raw = tensor.raw_data(); std::ssize(raw) == size) {
    append_blocks([&](int64_t at, std::span<std::byte> into) { std::memcpy(into.data(), &raw[at], into.size()); });
  }
  append(tensor.float_data());
  append(tensor.double_data());
  append(tensor.int32_data());
  append(tensor.int64_data());
  if (std::ssize(numbers) != shape_of(tensor).count()) refuse_data(tensor);
  return numbers;
}

std::vector<float> ModelFile::floats(const pb::TensorProto& tensor) const { return elements<float>(tensor); }

Tensor ModelFile::constant(const pb::TensorProto& tensor) const {
  constant_count(shape_of(tensor));
  Numbers numbers = elements<double>(tensor);
  return Tensor::constant(*element_of(tensor.data_type()), shape_of(tensor), std::move(numbers));
}

Shape shape_of(const pb::TensorProto& tensor) { return shape_of(Integers(tensor.dims().begin(), tensor.dims().end())); }

std::string dtype_of(const pb::TensorProto& tensor) { return std::string(stored_type(tensor).dtype); }

const std::string* find_metadata(const pb::ModelProto& model, std::string_view key) {
  const auto found = std::ranges::find(model.metadata_props(), key, &pb::StringStringEntryProto::key);
  return found == model.metadata_props().end() ? nullptr : &found->value();
}

void set_metadata(pb::ModelProto& model, const std::string& key, const std::string& value) {
  auto& entries = *model.mutable_metadata_props();
  const auto found = std::ranges::find(entries, key, &pb::StringStringEntryProto::key);
  pb::StringStringEntryProto& entry = found == entries.end() ? *entries.Add() : *found;
  entry.set_key(key);
  entry.set_value(value);
}

bool is_anonymous(const std::string& name) {
  return name.starts_with("onnx::") || name.starts_with("/") ||
         (name.starts_with("val_") && parse_count(name.substr(4)));
}

void set_bytes(pb::TensorProto& tensor, std::string bytes) {
  pb::TensorProto plain;
  plain.set_name(tensor.name());
  plain.set_data_type(tensor.data_type());
  *plain.mutable_dims() = tensor.dims();
  plain.set_raw_data(std::move(bytes));
  tensor.Swap(&plain);
}

void set_floats(pb::TensorProto& tensor, std::span<const float> values) {
  with_type(tensor.data_type(), [&]<typename Stored>(Stored) {
    const std::vector<Stored> stored(values.begin(), values.end());
    set_bytes(tensor, {reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(Stored)});
  });
}

void for_each_graph(pb::GraphProto& graph, const std::function<void(pb::GraphProto&)>& visit) {
  visit(graph);
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) for_each_graph(*attribute.mutable_g(), visit);
    }
  }
}

std::vector<std::string> names_read(const pb::NodeProto& node) {
  std::vector<std::string> names(node.input().begin(), node.input().end());
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (!attribute.has_g()) continue;
    const std::unordered_map<std::string, int> own = find_makers(attribute.g());
    const auto add = [&](const std::string& name) {
      if (!own.contains(name)) names.push_back(name);
    };
    for (const pb::NodeProto& inner : attribute.g().node()) std::ranges::for_each(names_read(inner), add);
    for (const pb::ValueInfoProto& output : attribute.g().output()) add(output.name());
  }
  return names;
}

void sort_nodes(pb::GraphProto& graph) {
  const std::unordered_map<std::string, int> makers = find_makers(graph);
  const auto add_maker = [&](const std::string& name, std::vector<int>& nodes) {
    const auto found = makers.find(name);
    if (found == makers.end()) refuse("the graph reads {:?}, which nothing in it makes", name);
    if (found->second >= 0) nodes.push_back(found->second);
  };
  AdjacencyLists sources(graph.node_size());
  for (int index = 0; index < graph.node_size(); ++index) {
    for (const std::string& input : names_read(graph.node(index))) {
      if (!input.empty()) add_maker(input, sources[index]);
    }
  }
  const std::vector<int> order = running_order(graph, sources);

  std::vector<int> pending;
  for (const pb::ValueInfoProto& output : graph.output()) add_maker(output.name(), pending);
  std::vector<bool> needed(sources.size());
  while (!pending.empty()) {
    const int index = pending.back();
    pending.pop_back();
    if (!needed[index]) pending.insert(pending.end(), sources[index].begin(), sources[index].end());
    needed[index] = true;
  }
  google::protobuf::RepeatedPtrField<pb::NodeProto> sorted;
  for (const int index : order) {
    if (needed[index]) sorted.Add()->Swap(graph.mutable_node(index));
  }
  graph.mutable_node()->Swap(&sorted);
}

}  // namespace traind::onnx

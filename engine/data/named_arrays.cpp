#include "engine/data/named_arrays.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/data/array_set.h"
#include "engine/data/npy_targets.h"

namespace traind {
namespace {

constexpr size_t kMostFilesShown = 8;

std::string describe_batch(const Shape& sample) {
  std::string text = "[N";
  for (const int64_t extent : sample) text += extent > 0 ? fmt::format(",{}", extent) : ",any";
  return text + "]";
}

// A folder's arrays, of which a missing one is refused.
class ArrayFolder {
 public:
  explicit ArrayFolder(const ScanRequest& request) : request_(request) {
    for (const Source::Entry& entry : request.source.list(request.path)) {
      if (entry.name.ends_with(".npy")) names_.push_back(escaped_utf8(entry.name));
    }
  }

  File open_input(const Field& input) const {
    const bool is_only = request_.inputs.size() == 1 && !has(input.name + ".npy") && has("x.npy");
    return open(is_only ? "x.npy" : input.name + ".npy", fmt::format("the input {:?}", input.name));
  }

  File open(const std::string& name, std::string_view purpose) const {
    if (has(name)) return request_.source.open(request_.path / name);
    const std::span shown = std::span(names_).first(std::min(names_.size(), kMostFilesShown));
    refuse("{} has no {} for {}; it has {}{}", request_.path.string(), name, purpose,
           shown.empty() ? "no .npy file" : fmt::to_string(fmt::join(shown, ", ")),
           shown.size() < names_.size() ? ", ..." : "");
  }

 private:
  bool has(const std::string& name) const { return std::ranges::count(names_, name) > 0; }

  const ScanRequest& request_;
  std::vector<std::string> names_;
};

class NamedArrays final : public ArraySet {
 public:
  explicit NamedArrays(const ScanRequest& request) {
    const ArrayFolder folder(request);
    for (const Field& input : request.inputs) inputs_.emplace_back(input, folder.open_input(input));
    check_same_samples(inputs_);
    std::vector<const NpyArray*> arrays;
    for (const NamedArray& input : inputs_) {
      if (request.checks_integers) input.check_integers();
      arrays.push_back(&input.array());
      info_.schema.fields.push_back(input.field());
    }
    if (request.needs_targets) arrays.push_back(&open_targets(request, folder));
    take_arrays(request.source, std::move(arrays));
  }

  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override {
    return std::make_unique<Reader>(*this);
  }
  int32_t class_of(int64_t index) const override { return y_ ? y_->class_of(index) : 0; }
  void read_targets(int64_t index, const Sample& sample) const override {
    if (y_) y_->read(index, sample);
  }

  uint64_t copy_key(int64_t index, Effort effort) const override {
    uint64_t key = 0;
    for (const NamedArray& input : inputs_) {
      const NpyArray& array = input.array();
      const int64_t offset = array.offset_of(index * array.per_row());
      key = Random({key, copy_key_of(array.file(), offset, array.bytes_of(array.per_row()), effort)}).next();
    }
    return key;
  }

 private:
  class Reader final : public SampleReader {
   public:
    explicit Reader(const NamedArrays& set) : set_(set) {}

    std::optional<SkippedFile> read(int64_t index, Random& /*random*/, const Sample& sample) override {
      set_.check(index);
      for (const NamedArray& input : set_.inputs_) input.read(index, sample);
      set_.read_targets(index, sample);
      return std::nullopt;
    }

   private:
    const NamedArrays& set_;
  };

  const NpyArray& open_targets(const ScanRequest& request, const ArrayFolder& folder) {
    constexpr std::string_view kPurpose = R"(the labels, which a graph without an output called "loss" needs)";
    const NpyArray header(folder.open("y.npy", kPurpose));
    const int64_t samples = inputs_.front().samples();
    if (header.shape()[0] != samples || header.shape().rank() > 2) {
      refuse(R"({} has the shape {}, and must be [{}] or [{},K]; for other targets, give the graph an output "loss")",
             header.name(), to_string(header.shape()), samples, samples);
    }
    const NpyTargets& targets = y_.emplace(folder.open("y.npy", kPurpose), request, samples, Shape{1});
    DatasetInfo labelled;
    targets.describe({}, labelled);
    info_.schema.fields.push_back(labelled.schema.fields.back());
    info_.outputs = labelled.outputs;
    return targets.array();
  }

  std::vector<NamedArray> inputs_;
  std::optional<NpyTargets> y_;
};

}  // namespace

NamedArray::NamedArray(const Field& input, File file, bool may_be_single)
    : array_(std::move(file)), input_(input.name), field_{input_field(input.name), input.type} {
  if (array_.fortran_order()) {
    refuse("{} is in Fortran order; save numpy.ascontiguousarray(array) instead", array_.name());
  }
  if (array_.is_float() && !is_float(input.type.dtype)) {
    refuse("{} holds floats, and the input {:?} takes {}", array_.name(), input_,
           input.type.dtype == DType::kU8 ? "booleans" : "integers");
  }
  const Shape& wanted = input.type.shape;
  const Shape& stored = array_.shape();
  const bool is_single = may_be_single && stored.rank() == wanted.rank();
  field_.type.shape = Shape(std::span(stored.begin() + (is_single ? 0 : 1), stored.end()));
  const auto fits = [](int64_t extent, int64_t fixed) { return fixed == 0 || extent == fixed; };
  // A column and a plain list have the same numbers.
  if (field_.type.shape.count() == 1 && wanted.count() == 1) field_.type.shape = wanted;
  if (!std::ranges::equal(field_.type.shape, wanted, fits)) {
    refuse("{} has the shape {}, and the input {:?} takes {}", array_.name(), to_string(stored), input_,
           describe_batch(wanted));
  }
}

// Calls take(position, value) for each.
template <typename Take>
void NamedArray::read_integers(int64_t first, int64_t count, const Take& take) const {
  const bool are_booleans = field_.type.dtype == DType::kU8;
  const int64_t least = are_booleans ? 0 : INT32_MIN;
  const int64_t most = are_booleans ? 1 : INT32_MAX;
  std::array<int64_t, 1024> values;  // NOLINT(*-member-init): clearing it would cost more than a row.
  for (int64_t done = 0; done < count; done += std::ssize(values)) {
    const std::span run = std::span<int64_t>(values).first(std::min(std::ssize(values), count - done));
    array_.read_integers(first + done, run);
    for (int64_t position = done; const int64_t value : run) {
      if (value < least || value > most) {
        refuse(R"(the sample "{}" has {} in {}, and the input {:?} takes {})",
               (first + position) / field_.type.shape.count(), value, array_.name(), input_,
               are_booleans ? "only 0 and 1" : "integers that fit 32 bits");
      }
      take(position++, value);
    }
  }
}

void NamedArray::read(int64_t index, const Sample& sample) const {
  const int64_t count = field_.type.shape.count();
  const auto store = [&]<typename T>(std::span<T> values) {
    read_integers(index * count, count,
                  [&](int64_t position, int64_t value) { values[position] = static_cast<T>(value); });
  };
  if (field_.type.dtype == DType::kI32) return store(sample.view<int32_t>(field_.name));
  if (field_.type.dtype == DType::kU8) return store(sample.view<uint8_t>(field_.name));
  array_.read(index * count, count, sample.view<float>(field_.name).data());
}

void NamedArray::check_integers() const {
  const bool always_fit = is_float(field_.type.dtype) || (field_.type.dtype == DType::kI32 && array_.bytes_of(1) < 4);
  if (!always_fit) read_integers(0, array_.shape().count(), [](int64_t /*position*/, int64_t /*value*/) {});
}

void check_same_samples(std::span<const NamedArray> arrays) {
  for (const NamedArray& other : arrays) {
    if (other.samples() == arrays.front().samples()) continue;
    refuse("{} has {} samples, and {} has {}", arrays.front().array().name(), arrays.front().samples(),
           other.array().name(), other.samples());
  }
}

std::shared_ptr<const Dataset> scan_named_arrays(const ScanRequest& request) {
  return std::make_shared<NamedArrays>(request);
}

}  // namespace traind

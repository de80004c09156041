#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 1 << 16;

// Converts `count` packed values, and writes them `stride` apart.
template <typename Stored>
void to_floats(const std::byte* from, int64_t count, float* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof(Stored), sizeof(Stored));
    to[i * stride] = static_cast<float>(value);
  }
}

struct Element {
  std::string_view code;
  int64_t size;
  void (*convert)(const std::byte*, int64_t, float*, int64_t);
};

template <typename Stored>
constexpr Element element(std::string_view code) {
  return {code, sizeof(Stored), to_floats<Stored>};
}

constexpr std::array kElements{element<_Float16>("f2"), element<float>("f4"),    element<double>("f8"),
                               element<int8_t>("i1"),   element<int16_t>("i2"),  element<int32_t>("i4"),
                               element<int64_t>("i8"),  element<uint8_t>("u1"),  element<uint16_t>("u2"),
                               element<uint32_t>("u4"), element<uint64_t>("u8"), element<uint8_t>("b1")};

// A .npy file, of which only the header is held. Thread-safe.
class NpyArray {
 public:
  explicit NpyArray(File file) : file_(std::move(file)) {
    const std::string header = read_header();
    parse_type(value_of(header, "descr", "'\"", "'\""));
    parse_shape(value_of(header, "shape", "(", ")"));
    if (header.find("True") != std::string::npos &&
        std::ranges::count_if(shape_, [](int64_t n) { return n > 1; }) > 1) {
      refuse("{} is in Fortran order; save numpy.ascontiguousarray(array) instead", name());
    }
    double claimed = element_->size;
    for (const int64_t extent : shape_) claimed *= extent;
    if (claimed == 0 || shape_.rank() == 0) refuse("{} holds no samples: its shape is {}", name(), to_string(shape_));
    if (claimed > file_.size() - start_) {
      refuse("{} is truncated: its header claims the shape {}, and it has {}", name(), to_string(shape_),
             format_bytes(file_.size()));
    }
  }

  std::string name() const { return file_.path().string(); }
  const Shape& shape() const { return shape_; }
  bool is_float() const { return element_->code.starts_with('f'); }

  // Reads `count` values from position `first` on, and writes them `stride` apart.
  void read(int64_t first, int64_t count, float* to, int64_t stride = 1) const {
    std::array<std::byte, 1 << 16> buffer;
    const int64_t size = element_->size;
    for (int64_t done = 0; done < count;) {
      const int64_t part = std::min(count - done, std::ssize(buffer) / size);
      file_.read_at(start_ + (first + done) * size, std::span(buffer).first(part * size));
      for (int64_t i = 0; swapped_ && i < part; ++i) std::ranges::reverse(std::span(buffer).subspan(i * size, size));
      element_->convert(buffer.data(), part, to + done * stride, stride);
      done += part;
    }
  }

 private:
  [[noreturn]] void refuse_header() const { refuse("{} is not a .npy file as numpy.save writes them", name()); }

  std::string read_header() {
    std::array<uint8_t, 12> prefix{};
    if (file_.size() == 0) refuse("{} is empty", name());
    if (file_.size() < std::ssize(prefix)) refuse_header();
    file_.read_at(0, std::as_writable_bytes(std::span(prefix)));
    if (std::memcmp(prefix.data(), kMagic.data(), kMagic.size()) != 0) refuse_header();
    const int64_t offset = prefix[6] == 1 ? 10 : 12;
    int64_t length = 0;
    for (int64_t byte = offset - 1; byte >= 8; --byte) length = length << 8 | prefix[byte];
    start_ = offset + length;
    if (length > kMaxHeaderBytes || start_ > file_.size()) refuse_header();
    std::string header(length, '\0');
    file_.read_at(offset, std::as_writable_bytes(std::span(header)));
    return header;
  }

  // The header is a Python dictionary. Gives what stands between the delimiters after a key.
  std::string_view value_of(std::string_view header, std::string_view key, const char* open, const char* close) const {
    const size_t begin = header.find_first_of(open, header.find(':', header.find(key)));
    const size_t end = header.find_first_of(close, begin + 1);
    if (begin == std::string_view::npos || end == std::string_view::npos) refuse_header();
    return header.substr(begin + 1, end - begin - 1);
  }

  void parse_type(std::string_view type) {
    element_ = std::ranges::find(kElements, type.substr(std::min<size_t>(1, type.size())), &Element::code);
    if (element_ == kElements.end()) {
      refuse("{} has the dtype '{}'; save an array of floats, integers or booleans", name(), type);
    }
    swapped_ = type.starts_with(std::endian::native == std::endian::little ? '>' : '<');
  }

  void parse_shape(std::string_view text) {
    for (size_t next = 0; (next = text.find_first_not_of(", L", next)) != std::string_view::npos;) {
      int64_t extent = 0;
      const auto [end, error] = std::from_chars(&text[next], text.data() + text.size(), extent);
      if (error != std::errc() || extent < 0 || shape_.rank() == Dims::kMaxRank) refuse_header();
      shape_.push_back(extent);
      next = end - text.data();
    }
  }

  File file_;
  int64_t start_ = 0;
  const Element* element_ = nullptr;
  bool swapped_ = false;
  Shape shape_;
};

class Npy final : public Dataset {
 public:
  Npy(const DataRoots& roots, const fs::path& folder)
      : x_(roots.open(folder / "x.npy")), y_(roots.open(folder / "y.npy")) {
    const Shape& x = x_.shape();
    const Shape& y = y_.shape();
    if (x.rank() == 5) fail(ErrorCode::kUnimplemented, "{} holds volumes, which are not supported yet", x_.name());
    if (x.rank() != 4) refuse("{} has the shape {}, and must have four axes: N,C,H,W", x_.name(), to_string(x));
    if (x[0] > INT32_MAX) refuse("{} has {} samples, and the limit is {}", x_.name(), x[0], INT32_MAX);
    if (y[0] != x[0]) refuse("{} has {} samples, and {} has {}", x_.name(), x[0], y_.name(), y[0]);
    const int64_t per_sample = y.count() / y[0];
    if (y.rank() > 2 || (per_sample > 1 && !y_.is_float())) {
      refuse("{} has the shape {}; integer labels need the shape N, and float targets N or N,K", y_.name(),
             to_string(y));
    }
    info_ = {.samples = x[0], .input = {DType::kF32, {x[2], x[3], x[1]}}};
    if ((x[3] == 1 || x[3] == 3) && x[1] > 4) {
      info_.warnings.push_back(fmt::format(
          "{} is read as N,C,H,W, so it has {} channels; if it is N,H,W,C, save x.transpose(0, 3, 1, 2) instead",
          x_.name(), x[1]));
    }
    if (y_.is_float()) info_.target = {DType::kF32, {per_sample}};
    info_.outputs = y_.is_float() ? per_sample : count_classes();
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<Reader>(*this, transform.flip);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  class Reader final : public SampleReader {
   public:
    Reader(const Npy& set, double flip) : set_(set), flip_(flip) {}

    std::optional<SkippedFile> read(int64_t index, Random& random, std::span<std::byte> input,
                                    std::span<std::byte> target) override {
      set_.read_input(index, random.uniform() < flip_, view_as<float>(input).data());
      set_.read_target(index, target);
      return std::nullopt;
    }

   private:
    const Npy& set_;
    double flip_;
  };

  void read_input(int64_t index, bool flip, float* out) const {
    const int64_t channels = x_.shape()[1];
    const int64_t pixels = x_.shape()[2] * x_.shape()[3];
    for (int64_t channel = 0; channel < channels; ++channel) {
      x_.read((index * channels + channel) * pixels, pixels, out + channel, channels);
    }
    const int64_t row_size = x_.shape()[3] * channels;
    for (float* row = out; flip && row < out + pixels * channels; row += row_size) {
      for (float *left = row, *right = row + row_size - channels; left < right; left += channels, right -= channels) {
        std::swap_ranges(left, left + channels, right);
      }
    }
  }

  void read_target(int64_t index, std::span<std::byte> target) const {
    if (y_.is_float()) {
      y_.read(index * info_.outputs, info_.outputs, view_as<float>(target).data());
      return;
    }
    float label = 0;
    y_.read(index, 1, &label);
    store_label(checked_label(label, index, info_.outputs), target);  // The file may have changed since the scan.
  }

  // A float holds every label below kMaxClasses exactly.
  int32_t checked_label(float label, int64_t index, int64_t classes) const {
    if (label < 0 || label >= classes) {
      refuse("{} gives sample {} the label {:.0f}, out of the range 0 to {}", y_.name(), index, label, classes - 1);
    }
    return static_cast<int32_t>(label);
  }

  int64_t count_classes() const {
    int32_t largest = 0;
    std::array<float, 4096> labels{};
    for (int64_t first = 0; first < info_.samples; first += std::ssize(labels)) {
      const int64_t count = std::min(std::ssize(labels), info_.samples - first);
      y_.read(first, count, labels.data());
      for (int64_t i = 0; i < count; ++i) largest = std::max(largest, checked_label(labels[i], first + i, kMaxClasses));
    }
    return largest + 1;
  }

  NpyArray x_;
  NpyArray y_;
};

}  // namespace

std::shared_ptr<const Dataset> open_npy(const DataRoots& roots, const fs::path& folder) {
  if (roots.list(folder).empty()) refuse("{} is empty; it must hold x.npy and y.npy", folder.string());
  return std::make_shared<Npy>(roots, folder);
}

}  // namespace traind

#include "engine/data/npy_array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace traind {

struct NpyArray::Element {
  std::string_view code;
  int64_t size;
  void (*convert)(const std::byte*, int64_t, float*, int64_t);
  // Null for floats.
  void (*widen)(const std::byte*, std::span<int64_t>);
};

namespace {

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

template <typename Stored>
void to_integers(const std::byte* from, std::span<int64_t> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof(Stored), sizeof(Stored));
    to[i] = std::in_range<int64_t>(value) ? static_cast<int64_t>(value) : INT64_MAX;
  }
}

using Element = NpyArray::Element;

template <typename Stored>
constexpr Element element(std::string_view code) {
  Element result{code, sizeof(Stored), to_floats<Stored>, nullptr};
  if constexpr (std::is_integral_v<Stored>) result.widen = to_integers<Stored>;
  return result;
}

constexpr std::array kElements{element<_Float16>("f2"), element<float>("f4"),    element<double>("f8"),
                               element<int8_t>("i1"),   element<int16_t>("i2"),  element<int32_t>("i4"),
                               element<int64_t>("i8"),  element<uint8_t>("u1"),  element<uint16_t>("u2"),
                               element<uint32_t>("u4"), element<uint64_t>("u8"), element<uint8_t>("b1")};

}  // namespace

NpyArray::NpyArray(File file) : file_(std::move(file)) {
  const std::string header = read_header();
  parse_type(value_of(header, "descr", "'\"", "'\""));
  parse_shape(value_of(header, "shape", "(", ")"));
  fortran_order_ =
      header.find("True") != std::string::npos && std::ranges::count_if(shape_, [](int64_t n) { return n > 1; }) > 1;
  double claimed = element_->size;
  for (const int64_t extent : shape_) claimed *= extent;
  if (claimed == 0 || shape_.rank() == 0) refuse("{} holds no samples: its shape is {}", name(), to_string(shape_));
  if (claimed > file_.size() - start_) {
    refuse("{} is truncated: its header claims the shape {}, and it has {}", name(), to_string(shape_),
           format_bytes(file_.size()));
  }
}

bool NpyArray::is_float() const { return element_->code.starts_with('f'); }

int64_t NpyArray::bytes_of(int64_t count) const { return count * element_->size; }

// Calls convert(bytes, done, count) with each run of values, in the host's byte order.
template <typename Convert>
void NpyArray::read_runs(int64_t first, int64_t count, const Convert& convert) const {
  std::array<std::byte, 1 << 16> buffer;
  const int64_t size = element_->size;
  for (int64_t done = 0; done < count;) {
    const int64_t part = std::min(count - done, std::ssize(buffer) / size);
    file_.read_at(start_ + (first + done) * size, std::span(buffer).first(part * size));
    for (int64_t i = 0; swapped_ && i < part; ++i) std::ranges::reverse(std::span(buffer).subspan(i * size, size));
    convert(buffer.data(), done, part);
    done += part;
  }
}

void NpyArray::read(int64_t first, int64_t count, float* to, int64_t stride) const {
  read_runs(first, count, [&](const std::byte* bytes, int64_t done, int64_t part) {
    element_->convert(bytes, part, to + done * stride, stride);
  });
}

void NpyArray::read_integers(int64_t first, std::span<int64_t> to) const {
  read_runs(first, std::ssize(to), [&](const std::byte* bytes, int64_t done, int64_t part) {
    element_->widen(bytes, to.subspan(done, part));
  });
}

void NpyArray::refuse_header() const { refuse("{} is not a .npy file as numpy.save writes them", name()); }

std::string NpyArray::read_header() {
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
std::string_view NpyArray::value_of(std::string_view header, std::string_view key, const char* open,
                                    const char* close) const {
  const size_t begin = header.find_first_of(open, header.find(':', header.find(key)));
  const size_t end = header.find_first_of(close, begin + 1);
  if (begin == std::string_view::npos || end == std::string_view::npos) refuse_header();
  return header.substr(begin + 1, end - begin - 1);
}

void NpyArray::parse_type(std::string_view type) {
  element_ = std::ranges::find(kElements, type.substr(std::min<size_t>(1, type.size())), &Element::code);
  if (element_ == kElements.end()) {
    refuse("{} has the dtype '{}'; save an array of floats, integers or booleans", name(), type);
  }
  swapped_ = type.starts_with(std::endian::native == std::endian::little ? '>' : '<');
}

void NpyArray::parse_shape(std::string_view text) {
  for (size_t next = 0; (next = text.find_first_not_of(", L", next)) != std::string_view::npos;) {
    int64_t extent = 0;
    const auto [end, error] = std::from_chars(&text[next], text.data() + text.size(), extent);
    if (error != std::errc() || extent < 0 || shape_.rank() == Dims::kMaxRank) refuse_header();
    shape_.push_back(extent);
    next = end - text.data();
  }
}

}  // namespace traind

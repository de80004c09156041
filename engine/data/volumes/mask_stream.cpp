#include "engine/data/volumes/mask_stream.h"

#include <algorithm>
#include <array>
#include <new>

namespace traind {
namespace {

// zlib's defaults, and what asks it for gzip's header and checksum.
constexpr int kMemoryLevel = 8;
constexpr int kGzipWrapper = 16;
// zlib counts bytes in 32 bits.
constexpr size_t kVoxelsAtOnce = 1 << 20;

}  // namespace

MaskStream::MaskStream(File to, LabelValues values, Compression compression, std::string_view header)
    : file_(std::move(to)), values_(std::move(values)), is_compressed_(compression != Compression::kNone) {
  const int window = MAX_WBITS + (compression == Compression::kGzip ? kGzipWrapper : 0);
  if (is_compressed_ &&
      ::deflateInit2(&stream_, Z_DEFAULT_COMPRESSION, Z_DEFLATED, window, kMemoryLevel, Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  try {
    append(std::as_bytes(std::span(header)), Z_NO_FLUSH);
  } catch (...) {
    ::deflateEnd(&stream_);
    throw;
  }
}

MaskStream::~MaskStream() { ::deflateEnd(&stream_); }

void MaskStream::write(std::span<const float> classes) {
  for (size_t done = 0; done < classes.size(); done += kVoxelsAtOnce) {
    encode_labels(classes.subspan(done, std::min(kVoxelsAtOnce, classes.size() - done)), values_, plane_);
    append(plane_, Z_NO_FLUSH);
  }
}

void MaskStream::finish() { append({}, Z_FINISH); }

void MaskStream::append(std::span<const std::byte> bytes, int flush) {
  if (!is_compressed_) return file_.write(bytes);
  std::array<std::byte, 16 << 10> packed;
  stream_.next_in = const_cast<Bytef*>(reinterpret_cast<const Bytef*>(bytes.data()));
  stream_.avail_in = bytes.size();
  do {
    stream_.next_out = reinterpret_cast<Bytef*>(packed.data());
    stream_.avail_out = packed.size();
    ::deflate(&stream_, flush);
    file_.write(std::span(packed).first(packed.size() - stream_.avail_out));
  } while (stream_.avail_out == 0);
}

}  // namespace traind

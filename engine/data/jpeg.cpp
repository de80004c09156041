#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>
#include <string_view>
#include <vector>

#include <jpeglib.h>  // Needs <cstdio> before it.

#include "base/error.h"
#include "engine/data/image.h"
#include "engine/data/jpeg_kernels.h"
#include "engine/data/jpeg_scan.h"

namespace traind {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;

// Feeds libjpeg through a buffer of fixed size. Unlike libjpeg's own source, it does not pad a truncated file.
class FileSource : public jpeg_source_mgr {
 public:
  explicit FileSource(File file) : jpeg_source_mgr{}, file_(std::move(file)), size_(file_.size()) {
    init_source = term_source = [](j_decompress_ptr) {};
    fill_input_buffer = [](j_decompress_ptr jpeg) -> boolean {
      static_cast<FileSource*>(jpeg->src)->fill();
      return TRUE;
    };
    skip_input_data = [](j_decompress_ptr jpeg, long count) { static_cast<FileSource*>(jpeg->src)->skip(count); };
    resync_to_restart = jpeg_resync_to_restart;
  }

  const File& file() const { return file_; }
  // Of the next byte that libjpeg takes.
  int64_t position() const { return offset_ - bytes_in_buffer; }

  bool ends_with_end_marker() const {
    std::array<uint8_t, 2> tail{};
    file_.read_at(size_ - 2, std::as_writable_bytes(std::span(tail)));
    return tail[0] == 0xff && tail[1] == JPEG_EOI;
  }

 private:
  void fill() {
    if (offset_ >= size_) fail_truncated();
    // The first read is short, since a scan wants the header only.
    const int64_t count = std::min<int64_t>(size_ - offset_, offset_ == 0 ? 4096 : buffer_.size());
    file_.read_at(offset_, std::as_writable_bytes(std::span(buffer_).first(count)));
    offset_ += count;
    next_input_byte = buffer_.data();
    bytes_in_buffer = count;
  }

  void skip(int64_t count) {
    if (count <= 0) return;
    const int64_t buffered = std::min<int64_t>(count, bytes_in_buffer);
    next_input_byte += buffered;
    bytes_in_buffer -= buffered;
    offset_ += count - buffered;
  }

  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  std::array<JOCTET, 32 << 10> buffer_;
};

// Where it can, it decodes with a JpegScan. If that meets anything irregular, libjpeg takes over from the next row.
class Jpeg final : public Image {
 public:
  explicit Jpeg(File file) : source_(std::move(file)) {
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = [](j_common_ptr jpeg) {
      std::array<char, JMSG_LENGTH_MAX> message{};
      jpeg->err->format_message(jpeg, message.data());
      fail(ErrorCode::kDataLoss, "it is a damaged JPEG image ({})", message.data());
    };
    errors_.emit_message = [](j_common_ptr, int) {};  // Cameras write many harmless oddities.
    jpeg_create_decompress(&jpeg_);
    jpeg_.src = &source_;
  }
  ~Jpeg() override { jpeg_destroy_decompress(&jpeg_); }

  void read_header() {
    jpeg_save_markers(&jpeg_, kExifMarker, 0xffff);
    jpeg_read_header(&jpeg_, TRUE);
    header_ = {.width = jpeg_.image_width,
               .height = jpeg_.image_height,
               .channels = jpeg_.out_color_space == JCS_GRAYSCALE ? 1 : 3,
               .is_lossy = true,
               .orientation = orientation(),
               .most_shrink = DCTSIZE,
               .buffer_bytes = jpeg_has_multiple_scans(&jpeg_) ? coefficient_bytes() : 0,
               .planes = planes()};
    if (jpeg_.out_color_space == JCS_UNKNOWN) fail(ErrorCode::kDataLoss, "its JPEG colour space is unknown");
  }

  void start(const Window& window) override {
    window_ = window;
    if (BandLayout::of(header_, window.shrink).is_packed()) return start_libjpeg();
    try {
      rows_.emplace(BandLayout::of(header_, 1), *read_planes(), window);
    } catch (const IrregularScan&) {
      start_libjpeg();
    }
  }

  const uint8_t* next_row() override {
    if (rows_) {
      try {
        const uint8_t* row = rows_->next_row();
        ++window_.top;
        return row;
      } catch (const IrregularScan&) {
        start_libjpeg();
      }
    }
    JSAMPROW row = row_.data();
    jpeg_read_scanlines(&jpeg_, &row, 1);
    if (jpeg_.out_color_space == JCS_CMYK) ink_to_rgb();
    return row_.data() + margin_ * header_.channels;
  }

  void finish() override {
    if (source_.ends_with_end_marker()) return;
    // Either it is truncated or other data follows the image, and only decoding the rest tells which.
    if (scan_) {
      try {
        return scan_->finish();
      } catch (const IrregularScan&) {
        window_ = {.width = 1};
        start_libjpeg();
      }
    }
    while (jpeg_.output_scanline < jpeg_.output_height) next_row();
    jpeg_finish_decompress(&jpeg_);
  }

  BandReader* read_planes() override {
    if (header_.planes == Planes::kNone) return nullptr;
    const auto code = [](const JHUFF_TBL* table) {
      return ScanHeader::HuffmanCode{std::span(table->bits).subspan<1>(), table->huffval};
    };
    const auto component = [&](int index) {
      const jpeg_component_info& info = jpeg_.comp_info[index];
      return ScanHeader::Component{code(jpeg_.dc_huff_tbl_ptrs[info.dc_tbl_no]),
                                   code(jpeg_.ac_huff_tbl_ptrs[info.ac_tbl_no]),
                                   jpeg_.quant_tbl_ptrs[info.quant_tbl_no]->quantval};
    };
    scan_ = open_scan(source_.file(), {.layout = BandLayout::of(header_, 1),
                                       .components = {component(0), component(1), component(2)},
                                       .restart_interval = jpeg_.restart_interval,
                                       .offset = source_.position()});
    return scan_.get();
  }

 private:
  // kNone for all that a JpegScan does not decode.
  Planes planes() const {
    // libjpeg does not interpolate the chroma of a narrower image.
    constexpr JDIMENSION kLeastWidth = 5;
    if (jpeg_.jpeg_color_space != JCS_YCbCr || jpeg_.num_components != 3 || jpeg_.comps_in_scan != 3 ||
        jpeg_.progressive_mode || jpeg_.arith_code || jpeg_.data_precision != 8 || jpeg_.image_width < kLeastWidth ||
        !has_jpeg_kernels()) {
      return Planes::kNone;
    }
    const auto has = [](const auto& tables, int index) {
      return index >= 0 && index < std::ssize(tables) && tables[index] != nullptr;
    };
    for (int index = 0; index < 3; ++index) {
      const jpeg_component_info& info = jpeg_.comp_info[index];
      if (jpeg_.cur_comp_info[index] != &info || (index > 0 && info.h_samp_factor * info.v_samp_factor != 1) ||
          !has(jpeg_.dc_huff_tbl_ptrs, info.dc_tbl_no) || !has(jpeg_.ac_huff_tbl_ptrs, info.ac_tbl_no) ||
          !has(jpeg_.quant_tbl_ptrs, info.quant_tbl_no)) {
        return Planes::kNone;
      }
    }
    const std::pair luma(jpeg_.comp_info[0].h_samp_factor, jpeg_.comp_info[0].v_samp_factor);
    if (luma == std::pair(1, 1)) return Planes::k444;
    if (luma == std::pair(2, 1)) return Planes::k422;
    return luma == std::pair(2, 2) ? Planes::k420 : Planes::kNone;
  }

  void start_libjpeg() {
    rows_.reset();
    scan_.reset();
    const Window& window = window_;
    jpeg_.scale_denom = window.shrink;
    jpeg_start_decompress(&jpeg_);
    // Chroma is interpolated from neighbours, so the margin keeps the window's pixels what a whole decode gives.
    constexpr int64_t kMargin = 8;
    JDIMENSION left = std::max<int64_t>(window.left - kMargin, 0);
    JDIMENSION width = std::min<int64_t>(window.left + window.width + kMargin, jpeg_.output_width) - left;
    // A progressive file that lacks its last scans is smoothed across blocks, which a crop would change.
    if (jpeg_.progressive_mode) std::tie(left, width) = std::pair(0, jpeg_.output_width);
    jpeg_crop_scanline(&jpeg_, &left, &width);
    if (window.top > 0) jpeg_skip_scanlines(&jpeg_, window.top);
    margin_ = window.left - left;
    row_.resize(size_t{jpeg_.output_width} * jpeg_.output_components);
  }

  int orientation() const {
    for (jpeg_saved_marker_ptr marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      if (std::string_view(reinterpret_cast<const char*>(marker->data), marker->data_length).starts_with("Exif")) {
        return exif_orientation({marker->data, marker->data_length});
      }
    }
    return 1;
  }

  int64_t coefficient_bytes() const {
    int64_t blocks = 0;
    for (const jpeg_component_info& component : std::span(jpeg_.comp_info, jpeg_.num_components)) {
      blocks += int64_t{component.width_in_blocks + component.h_samp_factor} *
                (component.height_in_blocks + component.v_samp_factor);
    }
    return blocks * sizeof(JBLOCK);
  }

  // A file with Adobe's marker stores the paper left uncovered, and any other the ink.
  void ink_to_rgb() {
    const int to_paper = jpeg_.saw_Adobe_marker ? 0 : 255;
    for (size_t x = 0; x < jpeg_.output_width; ++x) {
      const int key = row_[4 * x + 3] ^ to_paper;
      for (int channel = 0; channel < 3; ++channel) {
        row_[3 * x + channel] = ((row_[4 * x + channel] ^ to_paper) * key + 127) / 255;
      }
    }
  }

  FileSource source_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct jpeg_{};
  // What is left of the window.
  Window window_;
  std::unique_ptr<JpegScan> scan_;
  std::optional<BandRows> rows_;
  // For libjpeg.
  std::vector<uint8_t> row_;
  int64_t margin_ = 0;
};

}  // namespace

std::unique_ptr<Image> open_jpeg(File file) {
  auto image = std::make_unique<Jpeg>(std::move(file));
  image->read_header();
  return image;
}

}  // namespace traind

#pragma once

// Decodes the commonest JPEGs, which have one Huffman-coded scan of Y, Cb and Cr, faster than libjpeg does and to the
// same bits. libjpeg reads their headers, and decodes all other files and whatever is irregular in these.

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "base/error.h"
#include "base/file.h"
#include "engine/data/bands.h"

namespace traind {

// The scan does not follow the standard, or is cut short. The bands that were read before this are right.
struct IrregularScan : Error {
  IrregularScan() : Error(ErrorCode::kDataLoss, "its JPEG data is irregular") {}
};

// What a JPEG's header says of its scan.
struct ScanHeader {
  struct HuffmanCode {
    // How many codes have 1 bit, 2 bits and so on.
    std::span<const uint8_t, 16> counts;
    std::span<const uint8_t, 256> symbols;
  };
  struct Component {
    HuffmanCode dc;
    HuffmanCode ac;
    // Row by row.
    std::span<const uint16_t, 64> quantisers;
  };

  BandLayout layout;
  std::array<Component, 3> components;
  // In minimum coded units. 0 is none.
  int64_t restart_interval;
  // Where the coded data starts in the file.
  int64_t offset;
};

// All of these may throw IrregularScan.
class JpegScan : public BandReader {
 public:
  // Passes over the remaining bands, and checks that the image's end marker follows them.
  virtual void finish() = 0;
};

// The file must outlive the result.
std::unique_ptr<JpegScan> open_scan(const File& file, const ScanHeader& header);

}  // namespace traind

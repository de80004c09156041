#pragma once

#include <memory>
#include <string>

#include "engine/data/volumes/scan_file.h"

namespace traind {

// A MetaImage file, raw or compressed, read as ITK reads it. Its channels are the values of each voxel, or the axes
// after the third.
class MetaImageVolume final : public ScanFile {
 public:
  // Whether a file that starts so is one. The format has no magic number.
  static bool is_start(std::string_view start);

  // Reads only the header. `source` is as for open_volume.
  MetaImageVolume(const File& file, const Source* source);

  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override;

 private:
  class Header;

  void read_layout(const Header& header, size_t rank, int64_t offset);
  void read_place(const Header& header, size_t rank);

  // The lines of a mask's header that give its sizes and its place.
  std::string mask_fields_;
};

}  // namespace traind

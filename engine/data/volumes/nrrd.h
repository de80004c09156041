#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/data/volumes/scan_file.h"

namespace traind {

// A NRRD file, raw or gzipped. Its channels are a first axis that is no axis of space, or
// the axes that follow those of space.
class NrrdVolume final : public ScanFile {
 public:
  static constexpr std::string_view kMagic = "NRRD000";

  // Reads only the header. `source` is as for open_volume.
  NrrdVolume(const File& file, const Source* source);

  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override;

  // What 3D Slicer calls each value of a segmentation. Empty for any other file.
  const std::map<int32_t, std::string>& segments() const { return segments_; }

 private:
  struct Header;

  void read_layout(const Header& header, int64_t offset);
  void read_place(const Header& header);

  // The lines of a mask's header that give its sizes and its place.
  std::string mask_fields_;
  std::map<int32_t, std::string> segments_;
};

}  // namespace traind

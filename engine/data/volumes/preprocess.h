#pragma once

#include <vector>

#include "engine/data/label_values.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {

// How a file's voxels reach the grid that the model sees: they are turned, and then resampled to `extent`.
struct Regridding {
  Turn turn;
  Extent extent{};
};

// The extent is the nearest whole numbers of voxels that fill the same box at the new spacing. Refuses one over the
// limit.
Regridding regridding_of(const std::string& name, const Geometry& image, int64_t channels,
                         const Preprocessing& preprocessing);

// The turn that brings the labels of an image, or a further channel, onto its voxels. Refuses them if there is none.
Turn alignment_of(const std::string& part_name, const Geometry& part, const std::string& image_name,
                  const Geometry& image, const Preprocessing& preprocessing);

// These refuse settings that are out of range, and settings for another number of channels.
void check_preprocessing(const Preprocessing& preprocessing);
void check_channels(const Preprocessing& preprocessing, int64_t channels);

// Of one channel's finite values.
struct ChannelMoments {
  double mean = 0;
  double deviation = 1;
};

// Writes a .npy file of C,W,H,D, which keeps NIfTI's order, so that it holds only a few planes. The image is regridded
// and clipped, and its moments follow the array. It is standardised as it is read.
// A 2D image is written as C,H,W. Unless it is resampled, its samples keep their width, and are clipped as they are
// read.
class ImageWriter {
 public:
  // `preprocessing` and `to` must outlive this. `widest` is the samples' type, if a 2D image comes in several files.
  ImageWriter(int64_t channels, const Extent& extent, const Preprocessing& preprocessing, File& to,
              SampleType widest = SampleType::kF32);

  // Appends the channels of a file. The image is whole once it has all.
  void add(VolumeFile& source, const Turn& turn);

 private:
  void write_header(const VolumeFile& first);
  void write_samples(std::span<const float> values);

  const int64_t channels_;
  const Extent extent_;
  const Preprocessing& preprocessing_;
  File& to_;
  SampleType type_;
  std::vector<std::byte> narrow_;
  std::vector<ChannelMoments> moments_;
};
std::vector<ChannelMoments> read_moments(const File& image, int64_t channels);

// Writes each voxel's class to a .npy file of D,H,W, in the source's order of axes.
// `read` fills each next plane.
void write_classes(const VolumeLayout& source, const PlaneSink& read, const Regridding& regridding, File& to);

// The most that writing an image or its classes holds, with VolumeFile::kBytes for the source.
int64_t preprocessing_bytes(const VolumeLayout& source, const Regridding& regridding);

}  // namespace traind

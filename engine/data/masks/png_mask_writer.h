#pragma once

#include <memory>

#include "engine/data/volumes/volume_file.h"

namespace traind {

// Takes rows, and gives each class its first label: as grey of 8 or 16 bits, as RGB, or as RGBA. If every class has a
// number and some have a colour too, the PNG has a palette. Without classes, each is written as its own number.
std::unique_ptr<MaskWriter> make_png_mask_writer(File to, int64_t width, int64_t height, const LabelMap& labels);
int64_t png_mask_writer_bytes(int64_t width);

}  // namespace traind

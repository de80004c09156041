#include "engine/data/volumes/reorienter.h"

#include "engine/data/volumes/volume_file.h"

namespace traind {
namespace {

Extent reversed(const Extent& axes) { return {axes[2], axes[1], axes[0]}; }

Turn in_stored_order(const Turn& turn) {
  const Turn reversal{.from = {2, 1, 0}};
  return reversal.then(turn).then(reversal);
}

bool keeps_planes(const Turn& stored) { return stored.from[0] == 0 && !stored.flipped[0]; }

}  // namespace

Reorienter::Reorienter(const Extent& extent, const Turn& turn, const std::filesystem::path& scratch_folder,
                       int64_t channels)
    : turn_(in_stored_order(turn)),
      from_(reversed(extent)),
      to_(turn_.permuted(from_)),
      across_(turn_.inverse().from[0]),
      channels_(channels) {
  if (turn_ == Turn()) return;
  turned_.resize(from_[1] * from_[2] * channels);
  if (keeps_planes(turn_)) return;
  gathered_.resize(to_[1] * to_[2] * channels);
  scratch_ = nameless_file(scratch_folder);
}

int64_t Reorienter::bytes(const Extent& extent, const Turn& turn, int64_t channels) {
  if (turn == Turn()) return 0;
  const Extent turned = turn.permuted(extent);
  const int64_t gathered = keeps_planes(in_stored_order(turn)) ? 0 : turned[0] * turned[1];
  return (extent[0] * extent[1] + gathered) * channels * int64_t{sizeof(float)};
}

void Reorienter::turn_plane(std::span<const float> plane) {
  const std::array axes{across_ == 0 ? 1 : 0, across_ == 2 ? 1 : 2};
  std::array<int64_t, 2> strides{};
  int64_t first = 0;
  for (int i = 0; i < 2; ++i) {
    strides[i] = turn_.from[axes[i]] == 1 ? from_[2] : 1;
    if (!turn_.flipped[axes[i]]) continue;
    first += (to_[axes[i]] - 1) * strides[i];
    strides[i] = -strides[i];
  }
  float* to = turned_.data();
  for (int64_t row = 0; row < to_[axes[0]]; ++row) {
    for (int64_t column = 0; column < to_[axes[1]]; ++column) {
      const int64_t voxel = first + row * strides[0] + column * strides[1];
      for (int64_t c = 0; c < channels_; ++c) *to++ = plane[voxel * channels_ + c];
    }
  }
}

void Reorienter::read_piece(int64_t position, int64_t offset, std::span<float> to) const {
  const int64_t old_plane = turn_.flipped[across_] ? from_[0] - 1 - position : position;
  scratch_.read_at((old_plane * std::ssize(turned_) + offset) * int64_t{sizeof(float)}, std::as_writable_bytes(to));
}

// A new plane is one old plane, or else has a run of voxels from each.
void Reorienter::gather_plane(int64_t index) {
  if (across_ == 0) return read_piece(index, 0, gathered_);
  const int64_t length = to_[3 - across_];
  const auto [run_stride, voxel_stride] =
      across_ == 1 ? std::array<int64_t, 2>{to_[2], 1} : std::array<int64_t, 2>{1, to_[2]};
  const std::span run = std::span(turned_).first(length * channels_);
  for (int64_t position = 0; position < from_[0]; ++position) {
    read_piece(position, index * length * channels_, run);
    for (int64_t i = 0; i < length; ++i) {
      const int64_t voxel = position * run_stride + i * voxel_stride;
      for (int64_t c = 0; c < channels_; ++c) gathered_[voxel * channels_ + c] = run[i * channels_ + c];
    }
  }
}

void Reorienter::push(std::span<float> plane, const PlaneSink& sink) {
  if (turn_ == Turn()) return sink(plane);
  turn_plane(plane);
  if (keeps_planes(turn_)) return sink(turned_);
  scratch_.write(std::as_bytes(std::span(turned_)));
  if (++pushed_ < from_[0]) return;
  for (int64_t index = 0; index < to_[0]; ++index) {
    gather_plane(index);
    sink(gathered_);
  }
}

}  // namespace traind

#include "worker/inference/input_array.h"

#include <fcntl.h>
#include <strings.h>

#include <algorithm>

#include "base/error.h"

namespace traind {

bool is_array(const std::string& name) {
  return ::strcasecmp(std::filesystem::path(name).extension().c_str(), ".npy") == 0;
}

void refuse_unprepared() {
  refuse("the job was trained on arrays, and does not know how they were made; give a .npy file like them");
}

InputArray::InputArray(const std::string& path, const Transform& transform, bool allows_rows)
    : array_(File::open(path, O_RDONLY)), channels_(transform.channels), pixels_(transform.extents().count()) {
  Shape whole{channels_};
  for (const int64_t extent : transform.extents()) whole.push_back(extent);
  std::vector<Shape> forms{whole};
  if (allows_rows && transform.height == 1) forms.push_back({channels_, transform.width});
  if (allows_rows && pixels_ == 1) forms.push_back({channels_});

  const Shape& shape = array_.shape();
  const auto fits = [&](const Shape& wanted) {
    const int more = shape.rank() - wanted.rank();
    return (more == 0 || more == 1) && std::equal(wanted.begin(), wanted.end(), shape.begin() + more);
  };
  const auto form = std::ranges::find_if(forms, fits);
  channels_last_ = form == forms.end();
  if (channels_last_ && !fits(transform.shape())) {
    refuse("it has the shape {}, and the model takes {} or several of those", to_string(shape),
           to_string(forms.back()));
  }
  if (array_.fortran_order()) refuse("it is in Fortran order; save numpy.ascontiguousarray(array) instead");
  is_single_ = (channels_last_ ? whole : *form).rank() == shape.rank();
}

void InputArray::read(int64_t index, std::span<float> sample) const {
  if (channels_last_) return array_.read(index * channels_ * pixels_, channels_ * pixels_, sample.data());
  for (int64_t channel = 0; channel < channels_; ++channel) {
    array_.read((index * channels_ + channel) * pixels_, pixels_, &sample[channel], channels_);
  }
}

}  // namespace traind

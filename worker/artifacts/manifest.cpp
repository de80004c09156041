#include "worker/artifacts/manifest.h"

#include <fcntl.h>

#include "base/error.h"
#include "proto/json.h"
#include "proto/stored_spec.h"
#include "worker/artifacts/weights_file.h"

namespace traind {

internal::Manifest read_manifest(const std::filesystem::path& checkpoint) {
  internal::Manifest manifest;
  about(kManifestFile, [&] { from_json(File::open(checkpoint / kManifestFile, O_RDONLY).read_all(), manifest); });
  if (manifest.format_version() != kCheckpointFormat) {
    fail(ErrorCode::kFailedPrecondition, "the checkpoint has format version {}, and this traind reads {}",
         manifest.format_version(), kCheckpointFormat);
  }
  upgrade_stored_spec(*manifest.mutable_spec());
  if (const v1::DataSpec& data = manifest.spec().data(); data.has_alpha() && manifest.preprocessing().alpha().empty()) {
    record_photo_keys(data, *manifest.mutable_preprocessing());
  }
  if (manifest.has_validation()) upgrade_stored_validation(*manifest.mutable_validation());
  if (manifest.cursor().has_best()) upgrade_stored_validation(*manifest.mutable_cursor()->mutable_best());
  return manifest;
}

void record_photo_keys(const v1::DataSpec& data, internal::Preprocessing& preprocessing) {
  preprocessing.set_alpha(data.alpha());
  preprocessing.set_crop_mode(data.crop_mode());
  *preprocessing.mutable_pixel_range() = data.pixel_range();
}

}  // namespace traind

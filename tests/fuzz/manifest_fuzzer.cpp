#include "server/store/manifest.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  file_of(kManifestFile, input);
  file_of(kWeightsFile, "");
  verify_files(folder(), read_manifest(folder()), CheckpointPart::kWhole);
}

#pragma once

#include <filesystem>

#include "engine/checkpoint/safetensors.h"
#include "engine/data/roots.h"
#include "worker/onnx/export/export.h"
#include "worker/onnx/module.h"

namespace traind::onnx {

class ModelFile;

// The ONNX file that a job trains. It keeps all its outputs if one is the loss, and otherwise the first.
class UserGraph {
 public:
  // open() and open_kept() refuse a file that is damaged, exceeds a limit, or has an unsupported opset or operator.
  static UserGraph open(const DataRoots& roots, const std::filesystem::path& path);
  // Opens a folder that keep() wrote, and leaves the weights on disk. Throws kFailedPrecondition if a file has changed.
  static UserGraph open_kept(const std::filesystem::path& folder);

  const Module& module() const { return *module_; }
  // What had to be guessed, or is left out.
  const std::vector<std::string>& warnings() const { return warnings_; }
  // What the exporter has folded away, and how to export the model whole. Empty if nothing was.
  const std::string& folding() const { return folding_; }
  // The names of the outputs that open() left out, by the extent that each declares for its second axis.
  const std::map<int64_t, std::string>& other_outputs() const { return other_outputs_; }
  // Returns the file's metadata under `key`, or an empty string.
  std::string metadata(std::string_view key) const;

  // The host memory that the graph holds and needs for importing, apart from its weights.
  int64_t host_bytes() const;

  // Writes a self-contained copy into a new folder, durably. This consumes the graph, so that its weights are never
  // held twice: load the copy with open_kept().
  void keep(const std::filesystem::path& folder) &&;

  // The graph for inference, with the tensors of `trained`, which must outlive the result.
  Export exported(const SafetensorsReader& trained, const Metadata& metadata) const;

 private:
  std::shared_ptr<ModelFile> file_;
  std::shared_ptr<const Module> module_;
  std::vector<std::string> warnings_;
  std::string folding_;
  std::map<int64_t, std::string> other_outputs_;
};

}  // namespace traind::onnx

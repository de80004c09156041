#include "worker/errands/errands.h"
#include "worker/footprint.h"
#include "worker/onnx/user_graph.h"
#include "worker/weights/file.h"

namespace traind {

void export_graph(const internal::ExportTask& task, Reporter& reporter) {
  const internal::Errand& errand = task.errand();
  const onnx::UserGraph graph = onnx::UserGraph::open_kept(errand.folders().model());
  const int64_t bytes = kProcessBytes + graph.export_bytes();
  internal::Need need;
  errand.device().has_gpu() ? need.set_host_bytes(bytes) : need.set_bytes(bytes);
  reporter.reserve(need);
  graph.export_to(task.file(), open_checkpoint_weights("the checkpoint", errand.checkpoint_folder())->reader);
}

}  // namespace traind

#include "worker/artifacts/weights_file.h"
#include "worker/inference/queries.h"
#include "worker/onnx/user_graph.h"
#include "worker/plan/footprint.h"

namespace traind {

void export_graph(const internal::ExportTask& task, Reporter& reporter) {
  const internal::Query& query = task.query();
  const onnx::UserGraph graph = onnx::UserGraph::open_kept(query.folders().model());
  const int64_t bytes = kProcessBytes + graph.export_bytes();
  internal::Need need;
  query.device().has_gpu() ? need.set_host_bytes(bytes) : need.set_bytes(bytes);
  reporter.reserve(need);
  graph.export_to(task.file(), open_checkpoint_weights("the checkpoint", query.checkpoint_folder())->reader);
}

}  // namespace traind

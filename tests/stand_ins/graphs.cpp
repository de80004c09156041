// Captured graphs, for both vendors.

#include "tests/stand_ins/runtime.h"

namespace traind::stand_ins::TRAIND_VENDOR {
namespace {

using Graph = std::vector<Work>;

Handles<Graph> graphs("graph");
Handles<Graph> executables("executable graph");

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Status RUNTIME(StreamBeginCapture)(RUNTIME(Stream_t) handle, RUNTIME(StreamCaptureMode) /*mode*/) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handle);
    stream->context.begin_capture(*stream);
  });
}

// The stream leaves the capture even if this fails.
Status RUNTIME(StreamEndCapture)(RUNTIME(Stream_t) handle, RUNTIME(Graph_t) * graph) {
  *graph = nullptr;
  std::exception_ptr failure;
  Graph captured;
  try {
    const auto stream = streams().find(handle);
    captured = stream->context.end_capture(*stream);
  } catch (const Failure&) {
    failure = std::current_exception();
  }
  return answer(__func__, [&] {
    if (failure) std::rethrow_exception(failure);
    graphs.add(graph, std::make_shared<Graph>(std::move(captured)));
  });
}

Status RUNTIME(GraphDestroy)(RUNTIME(Graph_t) graph) {
  return answer(__func__, [&] { graphs.release(graph); });
}

Status RUNTIME(GraphInstantiateWithFlags)(RUNTIME(GraphExec_t) * executable, RUNTIME(Graph_t) graph,
                                          unsigned long long /*flags*/) {
  return answer(__func__, [&] { executables.add(executable, graphs.find(graph)); });
}

Status RUNTIME(GraphExecDestroy)(RUNTIME(GraphExec_t) executable) {
  return answer(__func__, [&] { executables.release(executable); });
}

Status RUNTIME(GraphLaunch)(RUNTIME(GraphExec_t) executable, RUNTIME(Stream_t) handle) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handle);
    const auto graph = executables.find(executable);
    stream->context.forbid_in_capture();
    for (const Work& work : *graph) stream->context.submit(*stream, work);
  });
}

#ifndef __HIP_PLATFORM_AMD__
Status cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return answer(__func__, [&] {
    executables.find(executable);
    streams().find(stream)->context.forbid_in_capture();
  });
}
#endif

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::TRAIND_VENDOR

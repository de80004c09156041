#include "engine/backends/gpu/recorder.h"

#include <utility>

#include "engine/backends/gpu/graph_trial.h"

namespace traind::gpu {

Work Recorder::record(Work work) {
  try {
    return record_or_throw(work);
  } catch (const Error& error) {
    give_up(error);
    return work;
  }
}

Work Recorder::record_or_throw(Work work) {
  if (captures_ && std::exchange(awaits_trial_, false)) hold_trial();
  if (!captures_) return work;
  const std::shared_ptr<CapturedGraph> graph = driver_.capture(work);
  return [this, work = std::move(work), graph] {
    try {
      if (captures_) return graph->replay();
    } catch (const Error& error) {
      give_up(error);
    }
    work();
  };
}

void Recorder::hold_trial() {
  try {
    try_graphs(driver_, kernels_, transfers_);
  } catch (const Error& error) {
    give_up(error);
  }
}

void Recorder::give_up(const Error& error) {
  transfers_.finish();  // Throws if the whole context is lost, which is no fault of the graph.
  captures_ = false;
  warn_(
      fmt::format("a step cannot run as a captured graph, so its kernels are launched one by one, which is slower: {}",
                  error.what()));
}

}  // namespace traind::gpu

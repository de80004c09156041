#include "server/service/evaluation_reply.h"

#include <ranges>

#include "server/web/report.h"

namespace traind {
namespace {

constexpr size_t kMaxReplyBytes = (4 << 20) - (1 << 10);
constexpr size_t kLeastReportBytes = 2'000'000;

void shrink(v1::Validation& reply, size_t max_bytes) {
  size_t bytes = reply.ByteSizeLong();
  for (v1::Mistake& mistake : std::views::reverse(*reply.mutable_mistakes())) {
    if (bytes <= max_bytes) return;
    bytes -= mistake.thumbnail().size();
    mistake.clear_thumbnail();
  }
  while (bytes > max_bytes && !reply.mistakes().empty()) {
    bytes -= reply.mistakes().rbegin()->ByteSizeLong();
    reply.mutable_mistakes()->RemoveLast();
  }
}

}  // namespace

v1::Validation evaluation_reply(const v1::EvaluateJobRequest& request, const v1::Job& job, v1::Validation evaluation) {
  if (!request.report()) {
    shrink(evaluation, kMaxReplyBytes);
    return evaluation;
  }
  v1::Validation reply = evaluation;
  if (!request.thumbnails()) {
    for (v1::Mistake& mistake : *reply.mutable_mistakes()) mistake.clear_thumbnail();
    reply.clear_examples();
    reply.clear_legend();
  }
  shrink(reply, kMaxReplyBytes - kLeastReportBytes);
  reply.set_report(write_report(job, evaluation, request.path(), kMaxReplyBytes - reply.ByteSizeLong()));
  return reply;
}

}  // namespace traind

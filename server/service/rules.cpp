#include "server/service/rules.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace traind {
namespace {

using enum Role;
using enum Rule::Reach;
using enum Rule::Record;

// A viewer's calls start no worker. A call that reads a job's data needs its owner.
constexpr auto kRules = std::to_array<Rule>({
    {"SubmitJob", kMember},
    {"SubmitGrid", kMember},
    {"PlanJob", kMember},
    {"GetJob", kViewer},
    {"ListJobs", kViewer},
    {"CompareJobs", kViewer},
    {"WatchJob", kViewer},
    {"PauseJob", kMember, kOwnJob, kRecorded},
    {"ResumeJob", kMember, kOwnJob, kRecorded},
    {"CancelJob", kMember, kOwnJob, kRecorded},
    {"DeleteJob", kMember, kOwnJob, kRecorded},
    {"GetHistory", kViewer},
    {"StreamLogs", kViewer},
    {"ListCheckpoints", kViewer},
    {"ExportWeights", kViewer},
    {"EvaluateJob", kMember, kOwnJob, kRecorded},
    {"Predict", kMember},
    {"ProfileJob", kMember, kOwnJob, kRecorded},
    {"WhoAmI", kViewer},
    {"CreateToken", kAdmin},
    {"ListTokens", kAdmin},
    {"RevokeToken", kAdmin},
    {"ListEvents", kViewer},
    {"ListDevices", kViewer},
    {"GetCache", kViewer},
    {"ClearCache", kAdmin, kAny, kRecorded},
    {"UploadModel", kMember, kAny, kRecorded},
    {"UploadData", kMember, kAny, kRecorded},
    {"CreateUpload", kMember},
    {"UploadBlobs", kMember},
    {"ListUploads", kViewer},
    {"DeleteUpload", kMember, kAny, kRecorded},
    // gRPC's reflection, and an HTTP request that fits no route.
    {"ServerReflectionInfo", kViewer},
    {"Unknown", kViewer},
});

}  // namespace

const Rule& rule_for(std::string_view rpc) {
  const auto* found = std::ranges::find(kRules, rpc, &Rule::rpc);
  if (found == kRules.end()) fail(ErrorCode::kInternal, "no rule says who may call {}", rpc);
  return *found;
}

}  // namespace traind

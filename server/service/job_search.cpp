#include "server/service/job_search.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <limits>
#include <set>
#include <sstream>

#include "base/error.h"
#include "server/service/comparison.h"
#include "server/service/planner.h"

namespace traind {
namespace {

constexpr size_t kMaxSearchBytes = 256;
constexpr size_t kMaxComparedJobs = 1000;
// What is read at a time. Other calls wait for the database meanwhile.
constexpr int kBatchJobs = 200;
constexpr size_t kBatchBytes = 1 << 20;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::vector<std::string> words_of(const std::string& search) {
  if (search.size() > kMaxSearchBytes)
    refuse("search has {} bytes, and the limit is {}", search.size(), kMaxSearchBytes);
  std::istringstream stream(lower_case(search));
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

bool has_all(const v1::Job& job, const std::vector<std::string>& words) {
  if (words.empty()) return true;
  const v1::JobSpec& spec = job.spec();
  std::string text = fmt::format("{} {} {} {} {}", job.id(), spec.name(), job.owner(), spec.model().name(),
                                 std::filesystem::path(spec.model().onnx()).filename().string());
  for (const auto& [key, value] : spec.labels()) text += fmt::format(" {}={}", key, value);
  text = lower_case(std::move(text));
  return std::ranges::all_of(words, [&](const std::string& word) { return text.find(word) != std::string::npos; });
}

// Calls `visit` with each job that matches, newest first, until it returns false.
void for_each_match(const Store& store, const v1::ListJobsRequest& filter, int64_t before,
                    const std::function<bool(v1::Job&)>& visit) {
  const std::vector<std::string> words = words_of(filter.search());
  while (true) {
    v1::ListJobsResponse batch = store.list(filter, before, kBatchJobs, kBatchBytes);
    for (v1::Job& job : *batch.mutable_jobs()) {
      if (has_all(job, words) && !visit(job)) return;
    }
    if (batch.next_page_token().empty()) return;
    before = std::stoll(batch.next_page_token());
  }
}

std::vector<std::string> ids_to_compare(const Store& store, const v1::CompareJobsRequest& request) {
  v1::ListJobsRequest filter;
  *filter.mutable_labels() = request.labels();
  filter.set_state(request.state());
  filter.set_search(request.search());
  filter.set_owner(request.owner());
  check_labels(filter.labels());
  if (!request.ids().empty() && filter.ByteSizeLong() > 0) refuse("give jobs' ids or a filter, not both");
  std::vector<std::string> ids;
  std::set<std::string> seen;
  const auto add = [&](const std::string& id) {
    if (seen.insert(id).second) ids.push_back(id);
    if (ids.size() > kMaxComparedJobs) {
      refuse("more than {} jobs would be compared, which is the limit; choose some by a label", kMaxComparedJobs);
    }
    return true;
  };
  std::ranges::for_each(request.ids(), add);
  if (request.ids().empty()) {
    for_each_match(store, filter, std::numeric_limits<int64_t>::max(), [&](v1::Job& job) { return add(job.id()); });
  }
  return ids;
}

}  // namespace

v1::ListJobsResponse search_jobs(const Store& store, const v1::ListJobsRequest& filter, int64_t before, int limit,
                                 size_t max_bytes) {
  if (filter.search().empty()) return store.list(filter, before, limit, max_bytes);
  v1::ListJobsResponse page;
  size_t bytes = 0;
  for_each_match(store, filter, before, [&](v1::Job& job) {
    if (page.jobs_size() < limit && bytes < max_bytes) {
      bytes += job.ByteSizeLong();
      *page.add_jobs() = std::move(job);
      return true;
    }
    // The next page starts with this job, unless it has just been deleted.
    const std::optional<JobRecord> next = store.find(job.id());
    if (next) page.set_next_page_token(std::to_string(next->sequence + 1));
    return !next;
  });
  return page;
}

v1::Comparison compare_found_jobs(const Store& store, const Scheduler& scheduler,
                                  const v1::CompareJobsRequest& request) {
  std::vector<JobSettings> jobs;
  for (const std::string& id : ids_to_compare(store, request)) {
    try {
      jobs.emplace_back(scheduler.snapshot(id).job, store.submitted_spec(id));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound || !request.ids().empty()) throw;  // It was deleted once found.
    }
  }
  return compare_jobs(jobs);
}

}  // namespace traind

// The part of Store that holds jobs' steps.

#include <algorithm>
#include <limits>

#include "server/store/statement.h"
#include "server/store/store.h"

namespace traind {
namespace {

constexpr int32_t kLastStep = std::numeric_limits<int32_t>::max();
const std::string kSelectSteps =
    "SELECT step, loss, lr, elapsed_seconds, phase, allocated_bytes, cached_bytes FROM steps WHERE job_id = ? ";

v1::StepRecord step_in(Statement& row) {
  v1::StepRecord record;
  record.set_step(row[0].getInt());
  record.set_loss(row[1].getDouble());
  record.set_lr(row[2].getDouble());
  record.set_elapsed_seconds(row[3].getDouble());
  record.set_phase(row[4].getInt());
  record.set_allocated_bytes(row[5].getInt64());
  record.set_cached_bytes(row[6].getInt64());
  return record;
}

void add_validations(SQLite::Database& database, const std::string& id, int32_t first, int32_t last,
                     v1::History& page) {
  Statement rows(database, "SELECT validation FROM validations WHERE job_id = ? AND step BETWEEN ? AND ? ORDER BY step",
                 id, first, last);
  while (rows.next()) *page.add_validations() = rows.message<v1::Validation>(0);
}

// At most `count` numbers from `first` to `last`, evenly spaced and ending with `last`.
std::vector<int32_t> spread(int64_t first, int64_t last, int64_t count) {
  count = std::min(count, last - first + 1);
  std::vector<int32_t> numbers;
  for (int64_t left = count - 1; left >= 0; --left) {
    numbers.push_back(last - (last - first) * left / std::max<int64_t>(count - 1, 1));
  }
  return numbers;
}

}  // namespace

void Store::buffer_steps(const std::string& id, const google::protobuf::RepeatedPtrField<v1::StepRecord>& steps) {
  const std::lock_guard lock(buffer_mutex_);
  std::vector<v1::StepRecord>& buffer = buffers_[id];
  buffer.insert(buffer.end(), steps.begin(), steps.end());
}

std::vector<v1::StepRecord> Store::buffered_steps(const std::string& id) const {
  const std::lock_guard lock(buffer_mutex_);
  const auto found = buffers_.find(id);
  return found == buffers_.end() ? std::vector<v1::StepRecord>() : found->second;
}

v1::History Store::history(const std::string& id, int32_t after_step, int limit) const {
  // The buffer is read first, so that a commit in between repeats steps and loses none.
  const std::vector<v1::StepRecord> buffered = buffered_steps(id);
  v1::History page;
  int32_t last_step = after_step;
  const auto add = [&](const v1::StepRecord& record) {
    if (record.step() <= last_step) return;
    if (page.steps_size() == limit) return page.set_next_page_token(std::to_string(last_step));
    *page.add_steps() = record;
    last_step = record.step();
  };

  const std::lock_guard lock(history_mutex_);
  Statement steps(*history_reader_, kSelectSteps + "AND step > ? ORDER BY step LIMIT ?", id, after_step, limit + 1);
  while (steps.next()) add(step_in(steps));
  for (const v1::StepRecord& record : buffered) add(record);
  if (after_step == kLastStep) return page;
  // A job that trains nothing is validated at step 0.
  add_validations(*history_reader_, id, after_step == 0 ? 0 : after_step + 1,
                  page.next_page_token().empty() ? kLastStep : last_step, page);
  return page;
}

v1::History Store::sampled_history(const std::string& id, int points) const {
  const std::vector<v1::StepRecord> buffered = buffered_steps(id);
  int32_t first = buffered.empty() ? kLastStep : buffered.front().step();
  int32_t last = buffered.empty() ? 0 : buffered.back().step();

  const std::lock_guard lock(history_mutex_);
  Statement oldest(*history_reader_, kSelectSteps + "ORDER BY step", id);
  if (oldest.next()) first = std::min(first, oldest[0].getInt());
  Statement newest(*history_reader_, kSelectSteps + "ORDER BY step DESC", id);
  if (newest.next()) last = std::max(last, newest[0].getInt());

  v1::History sample;
  Statement one(*history_reader_, kSelectSteps + "AND step = ?");
  for (const int32_t step : spread(first, last, points)) {
    one.bind(id);
    one.bind(step);
    if (one.next()) {
      *sample.add_steps() = step_in(one);
    } else if (const auto found = std::ranges::lower_bound(buffered, step, {}, &v1::StepRecord::step);
               found != buffered.end() && found->step() == step) {
      *sample.add_steps() = *found;
    }
    one.reset();
  }
  Statement count(*history_reader_, "SELECT count(*) FROM validations WHERE job_id = ?", id);
  count.next();
  Statement all(*history_reader_, "SELECT validation FROM validations WHERE job_id = ? ORDER BY step", id);
  int32_t passed = 0;
  for (const int32_t index : spread(0, count[0].getInt() - 1, points)) {
    while (passed <= index && all.next()) ++passed;
    *sample.add_validations() = all.message<v1::Validation>(0);
  }
  return sample;
}

}  // namespace traind

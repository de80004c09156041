#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/store/store.h"

// The named tokens in the database, and what each name owns.
namespace traind {

struct TokenRecord {
  // Without its secret.
  v1::Token token;
  // The secret's SHA-256, in hexadecimal.
  std::string sha256;
};

// By name, each with the number of its jobs.
std::vector<TokenRecord> stored_tokens(const Store& store);
// Replaces the token of the same name, if there is one.
void store_token(Store& store, const TokenRecord& record);

// Nothing for an unknown or deleted job.
std::optional<std::string> owner_of(const Store& store, const std::string& job_id);
int32_t count_jobs_of(const Store& store, const std::string& owner);

struct QueuedJobs {
  size_t own = 0;
  size_t all = 0;
};
QueuedJobs count_queued_jobs(const Store& store, const std::string& owner);

}  // namespace traind

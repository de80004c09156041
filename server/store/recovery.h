#pragma once

#include <string>

#include "server/store/checkpoints.h"

// What is done to a state directory before its daemon serves.
namespace traind {

// The jobs that have checkpoints and no row.
std::vector<std::string> unindexed_ids(const StateFolder& folder, const Store& store);

// Finishes what the last daemon had committed to: deletions and pauses. Its running jobs are queued again at their
// latest whole checkpoints, and partial files are removed.
void recover(const StateFolder& folder, Store& store, Checkpoints& checkpoints);

// Adds the jobs that have checkpoints and no row, from their manifests, as succeeded or paused. Their steps' history
// is lost. A damaged database is first renamed and replaced; a newer one is refused. Paused jobs will run on
// `gpu_model`. Returns how many were added.
int rebuild_index(const StateFolder& folder, const std::string& gpu_model);

// Removes the files and then the rows of a job that is marked as deleted. What fails is left for the next start.
void finish_deletion(const StateFolder& folder, Store& store, const std::string& id);

}  // namespace traind

#pragma once

#include <map>
#include <set>
#include <string>

#include "worker/onnx/model_file.h"

namespace traind::onnx {

using Names = std::set<std::string>;

// What training needs to know of a graph, and ONNX has no place for. The Python client writes it from the module
// itself; for any other file it is inferred at submit. It is stored as JSON in the model's metadata, so this is a
// stored format.
struct Notes {
  // The initialisers that the exported weights must have.
  Names state_dict;
  // Tied weights: maps each further name in the state_dict to the initialiser that it shares.
  std::map<std::string, std::string> tied;
  // An initialiser that is in none of the next three sets is classified by how the graph uses it.
  Names parameters;
  Names buffers;
  Names constants;
  // Parameters that are not trained, and the running statistics of norms in eval mode.
  Names frozen;
  // Values through which no gradient passes.
  Names detached;
  // The results of embeddings, each with the row that gets no gradient from it, or with -1.
  std::map<std::string, int64_t> padding_rows;
  // The results of the cross-entropies that smooth their labels, each with the share that it spreads.
  std::map<std::string, double> label_smoothing;
};

// Returns nothing if the model has no notes. Refuses malformed notes.
std::optional<Notes> read_notes(const pb::ModelProto& model);
void write_notes(const Notes& notes, pb::ModelProto& model);

// Infers the notes of a file that has none, once restore_module() has run and its nodes are sorted. Adds a warning for
// each guess that could be wrong. Refuses a module whose forward pass changes a buffer that it reads.
Notes infer_notes(const ModelFile& file, std::vector<std::string>& warnings);

}  // namespace traind::onnx

#pragma once

// The tasks that use a job without training it. Each plans, has `reporter` reserve that much, and only then takes
// memory.

#include "worker/link/reporter.h"

namespace traind {

v1::Validation evaluate(const internal::EvaluateTask& task, int cores, Reporter& reporter);

// Sends the predictions in the order of the inputs. One that cannot be read gets an error, and the rest go on.
void predict(const internal::PredictTask& task, int cores, Reporter& reporter);

void export_graph(const internal::ExportTask& task, Reporter& reporter);

}  // namespace traind

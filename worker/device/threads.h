#pragma once

namespace traind {

// Keeps OpenMP, and so our CPU kernels and oneDNN's, to usable_cores(), which it returns. The thread that will run
// kernels calls this before the first.
int limit_threads();

}  // namespace traind

#pragma once

// What a test tells the stand-ins, through files in their folder:
//   context    The bytes that a context takes. By default 128 MiB.
//   kernels    The bytes that each library's kernels take at their first use. By default 16 MiB.
//   foreign    The bytes that other programs hold.
//   exclusive  1 if a GPU takes one process at a time.
//   layout     1 if matrix instructions lay out their results otherwise than the manuals say.
//   cudnn      The version that cuDNN reports, such as 91300. By default that of its headers.
//   hip        The version that HIP reports, such as 50221153. By default that of ROCm 6.3.
//   eager      1 if work runs at once even while its stream is being captured, as HIP 5.2's kernels do.
//   shared     1 if a captured kernel runs with the arguments of its latest captured launch.
//   launches   If it exists, a byte is added for each kernel or fill that is queued, alone or in a graph.
//   plain_us, matrix_us, library_us
//              The microseconds that each kernel takes on the device's clock, which decides the tuner's races: traind's
//              plain ones, traind's on matrix instructions, and the libraries'. They may be negative.
//   calls      If it exists, a line is added for each use of a function or an engine.
//   faults     Lines of NAME KIND [USE], read as a process starts. With USE, only that use fails, counted from 1.
//
// KIND is `error` or `memory` (the call returns that), `crash` (SIGSEGV) or `hang`. For an engine it may also be
// `poison` (the context is spoiled for good), `nan`, or `large` (a NaN only on large inputs).
//
// NAME is a function such as cudaGraphLaunch, cudnn:compile for the building of an engine, or an engine:
//   cudnn:0, cublasLt:0  The fastest. It is not deterministic, so traind must not use it.
//   cudnn:1              Wants a terabyte of workspace.
//   cudnn:2              Declines every graph.
//   cudnn:3, cublasLt:1  Runs on tensor cores. cuDNN's rounds fp32 to TF32.
//   cudnn:4              Is compiled at run time.
//   cudnn:5, cublasLt:2  The slow fallback.

#include <filesystem>
#include <string>

namespace traind::stand_ins {

// $STAND_IN_FOLDER, else one in the temporary folder. Processes that share it share their GPUs.
const std::filesystem::path& folder();

// The number in the file of this name, as it is now, or `fallback` if there is no such file.
int64_t setting(const char* name, int64_t fallback);

// The same for a file of microseconds. The result and `fallback` are seconds.
double time_setting(const char* name, double fallback);

void count_launch();

// Counts one use of a function or an engine, and returns the kind of fault that is due at this use, or nothing.
std::string next_fault(const std::string& name);

}  // namespace traind::stand_ins

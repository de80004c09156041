#pragma once

#include "proto/job_file.h"
#include "tests/engine/data/files.h"
#include "worker/plan/planner.h"

namespace traind {

// Plans jobs on a folder that holds the npy set "set": 12 samples of 2 x 8 x 8, in 3 classes.
class JobTest : public testing::Test {
 protected:
  JobTest() {
    std::vector<int32_t> labels(12);
    for (int index = 0; index < 12; ++index) labels[index] = index % 3;
    write_file(root / "set/x.npy", npy_file("|i1", "(12, 2, 8, 8)", noise(12 * 128, 0)));
    write_file(root / "set/y.npy", npy_file("<i4", "(12,)", packed(labels)));
  }

  // The arguments are members of JSON objects: the job's, and those of its `data` and its `model`.
  static v1::JobSpec job(const std::string& rest, const std::string& data, const std::string& model = "") {
    const auto after_comma = [](const std::string& members) { return members.empty() ? "" : "," + members; };
    return parse_job_file(fmt::format(R"({{"model": {{"name": "resnet18"{}}}, "data": {{{}}}{}}})", after_comma(model),
                                      data, after_comma(rest)));
  }

  static v1::Device device() {
    v1::Device cpu;
    cpu.set_name("cpu");
    cpu.set_capacity_bytes(int64_t{64} << 30);
    return cpu;
  }

  v1::Plan plan(const v1::JobSpec& spec) {
    internal::PlanTask task;
    *task.mutable_spec() = spec;
    task.set_base_folder(root);
    task.add_data_roots(root);
    *task.mutable_device() = device();
    return plan_job(task, 2);
  }

  const std::string npy = R"("format": "npy", "train": "set")";
  const std::string synthetic = R"("format": "synthetic")";
  const std::string photos = R"("train": "photos")";
  ScratchFolder scratch;
  const std::filesystem::path root = scratch.path;
};

}  // namespace traind

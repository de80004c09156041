#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"

namespace traind {

// What the dataset.json of the Decathlon or of nnU-Net, in version 1 or 2, says. Any part may be missing.
struct DatasetJson {
  // By their values in masks. If there are any, the background is among them. There are none if there are regions.
  std::map<int32_t, std::string> classes;
  // Not empty if the labels are nnU-Net's regions, which overlap: the refusal for a job that names no classes itself.
  std::string regions_refusal;
  std::vector<std::string> channel_names;
  // Such as ".nii.gz".
  std::string file_ending;
};

// Refuses a file that is no JSON, and labels that are neither classes nor regions.
DatasetJson read_dataset_json(const File& file);

}  // namespace traind

#include <algorithm>

#include "base/text.h"
#include "base/utf8.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/results.h"
#include "proto/uploads.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// No format reads hidden files, so they are left out. A link that leads round in a circle ends in the system's error.
std::vector<Upload> files_in(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    refuse("{}: {}", folder.string(), fs::exists(folder) ? "name the folder that holds it" : "there is no such folder");
  }
  std::vector<Upload> files;
  int64_t bytes = 0;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
  for (; entry != fs::recursive_directory_iterator(); ++entry) {
    const std::string name = entry->path().lexically_relative(folder);
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      if (!entry->is_regular_file()) refuse("{} is neither a file nor a folder", entry->path().string());
      if (valid_utf8(name) != name) refuse("{}: the path is not UTF-8", entry->path().string());
      files.push_back({entry->path(), name});
      bytes += static_cast<int64_t>(entry->file_size());
    }
    if (std::ssize(files) > kMaxDataFiles || bytes > kMaxDataBytes) {
      refuse("{} has over {} files or {}, which are the limits for an upload; put it under a data root instead",
             folder.string(), kMaxDataFiles, format_bytes(kMaxDataBytes));
    }
  }
  if (files.empty()) refuse("{} has no files", folder.string());
  return files;
}

}  // namespace

ExitStatus upload(const Arguments& arguments) {
  const std::vector<Upload> files = files_in(arguments.path);
  Connection connection(arguments.location, Purpose::kQuery);
  const Interrupt interrupt;
  const v1::Upload data =
      connection.call([&](const Client& client) { return client.upload_data(files, interrupt.token()); });
  arguments.json ? print_json(data) : print_result(data.uri() + '\n');
  return kDone;
}

}  // namespace traind::trainctl

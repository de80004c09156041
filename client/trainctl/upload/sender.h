#pragma once

#include <filesystem>
#include <optional>

#include "client/trainctl/commands.h"
#include "client/trainctl/upload/selection.h"

namespace traind::trainctl {

// Makes uploads, and sends only what the daemon lacks. It shows its progress on standard error, outlasts a restart of
// the daemon, and throws Stopped after Ctrl-C.
class Sender {
 public:
  Sender(Connection& connection, const Arguments& arguments)
      : connection_(connection), unpack_(arguments.unpack), hidden_links_(arguments.hidden_links) {}

  Selection new_selection() const { return Selection(hidden_links_); }
  // Whether the path is an archive that send_path() would unpack.
  bool unpacks(const std::filesystem::path& path) const;

  // A folder, a file or an archive. The URI of a file that is sent as it is ends in its name.
  v1::Upload send_path(const std::filesystem::path& path) const;
  struct Unpacked {
    v1::Upload upload;
    // As Contents has it.
    std::string dropped_folder;
  };
  Unpacked send_archive(const std::filesystem::path& path) const;
  // `source` is shown as the upload's.
  v1::Upload send(const Selection& selection, const std::string& source) const;

 private:
  v1::Upload send(const std::function<std::unique_ptr<Contents>(const Meter&)>& hash, const std::string& source) const;

  Connection& connection_;
  std::optional<bool> unpack_;
  bool hidden_links_;
};

// `path` from `folder`, as the daemon would read it: `..` after a link is the parent of where that leads.
std::filesystem::path local_path(const std::filesystem::path& folder, const std::filesystem::path& path);
// Refuses a path that a job cannot name.
std::string uri_inside(const v1::Upload& upload, const std::string& suffix);

}  // namespace traind::trainctl

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "base/upload_uri.h"
#include "client/trainctl/results.h"
#include "client/trainctl/upload/sender.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

std::string describe_stay(const v1::Upload& upload) {
  constexpr int kJobsShown = 3;
  if (upload.has_expire_time()) {
    return fmt::format("until {}{}", format_time(upload.expire_time()), upload.finished() ? "" : ", unfinished");
  }
  const auto& jobs = upload.jobs();
  return fmt::format("for {}{}", fmt::join(jobs.begin(), jobs.begin() + std::min(jobs.size(), kJobsShown), ", "),
                     jobs.size() > kJobsShown ? ", ..." : "");
}

ExitStatus list_uploads(Connection& connection, const Arguments& arguments) {
  v1::ListUploadsRequest request;
  request.set_owner(arguments.owner);
  v1::ListUploadsResponse all;
  connection.for_each_page(
      request, [&](const v1::ListUploadsResponse& page) { all.mutable_uploads()->MergeFrom(page.uploads()); });
  std::ranges::sort(*all.mutable_uploads(), std::greater(), [](const v1::Upload& upload) {
    return std::pair(upload.create_time().seconds(), upload.create_time().nanos());
  });
  if (arguments.json) {
    print_json(all);
    return kDone;
  }
  Table table;
  table.add({"UPLOAD", "SOURCE", "OWNER", "FILES", "SIZE", "SENT", "KEPT"});
  for (const v1::Upload& upload : all.uploads()) {
    table.add({upload.uri(), upload.source(), upload.owner(), std::to_string(upload.files()),
               format_bytes(upload.bytes()), format_time(upload.create_time()), describe_stay(upload)});
  }
  print_result(table.to_string());
  return kDone;
}

ExitStatus delete_uploads(Connection& connection, const Arguments& arguments) {
  ExitStatus worst = kDone;
  for (const std::string& given : arguments.ids) {
    v1::DeleteUploadRequest request;
    request.set_id(upload_name(given).empty() ? given : std::string(upload_name(given)));
    request.set_owner(arguments.owner);
    try {
      connection.call([&](const Client& client) { client.delete_upload(request); });
      const std::string uri = std::string(kUploadScheme) + request.id();
      arguments.json ? print_json({{"uri", uri}}) : print_result(uri + '\n');
    } catch (const Error& error) {
      worst = std::max(worst, report(error));
      if (worst == kNoDaemon) break;
    }
  }
  return worst;
}

}  // namespace

ExitStatus upload(const Arguments& arguments) {
  const fs::path path = local_path(fs::current_path(), arguments.path);
  if (!fs::exists(path)) refuse("{}: there is no such file or folder", arguments.path);
  if (arguments.unpack == true && !is_file(path)) refuse("--unpack is for an archive, and {} is none", arguments.path);
  Connection connection(arguments.location, Purpose::kQuery);
  const v1::Upload upload = Sender(connection, arguments).send_path(path);
  arguments.json ? print_json(upload) : print_result(printable(upload.uri()) + '\n');
  return kDone;
}

ExitStatus uploads(const Arguments& arguments) {
  const bool deletes = arguments.action == "delete";
  if (deletes == arguments.ids.empty()) refuse("give `trainctl uploads`, or `trainctl uploads delete UPLOAD...`");
  Connection connection(arguments.location, Purpose::kQuery);
  return deletes ? delete_uploads(connection, arguments) : list_uploads(connection, arguments);
}

}  // namespace traind::trainctl

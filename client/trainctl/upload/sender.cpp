#include "client/trainctl/upload/sender.h"

#include <fcntl.h>

#include <algorithm>

#include "base/text.h"
#include "base/utf8.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/upload/archive_contents.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kMessageBytes = 1 << 20;
// Two rounds of sending are usual: the pages, and then the files.
constexpr int kMostRounds = 8;
constexpr size_t kBarWidth = 20;
constexpr size_t kMostSourceBytes = 255;

// A bar on a terminal, else a line now and then.
class ByteProgress {
 public:
  ByteProgress(std::string action, std::stop_token stop) : action_(std::move(action)), stop_(std::move(stop)) {}
  ByteProgress(const ByteProgress&) = delete;
  ~ByteProgress() { print_status(""); }

  void update(int64_t done, int64_t total) {
    if (stop_.stop_requested()) throw Stopped();
    const Clock::time_point now = Clock::now();
    if (now < next_update_) return;
    next_update_ = now + 100ms;
    std::string text = fmt::format("{} of {}", format_bytes(done), format_bytes(total));
    if (const double seconds = std::chrono::duration<double>(now - start_).count(); seconds > 1 && done > 0) {
      const double speed = static_cast<double>(done) / seconds;
      text += fmt::format("  {}/s  {} left", format_bytes(static_cast<int64_t>(speed)),
                          format_duration(static_cast<double>(total - done) / speed));
    }
    if (const auto columns = status_columns()) {
      const size_t filled = std::min(kBarWidth, kBarWidth * done / std::max<int64_t>(total, 1));
      const std::string bar = std::string(filled, '#') + std::string(kBarWidth - filled, '.');
      print_status(fit(fmt::format("[{}] {} {}", bar, action_, text), *columns));
    } else if (now >= next_line_) {
      print_note("{} {}", action_, text);
      next_line_ = now + 20s;
    }
  }

 private:
  std::string action_;
  std::stop_token stop_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_update_ = start_;
  Clock::time_point next_line_ = start_ + 20s;
};

// Asks the daemon what it lacks and sends that, until it lacks nothing.
class Transfer {
 public:
  Transfer(const Contents& contents, const std::string& source, std::stop_token stop)
      : contents_(contents), stop_(std::move(stop)) {
    PageCutter cutter(contents.files().size());
    for (const ListedFile& file : contents.files()) cutter.add(file);
    pages_ = cutter.finish();
    for (const std::string& page : pages_) request_.add_pages(Sha256::of(page));
    request_.set_source(valid_utf8(source.substr(0, kMostSourceBytes)));
  }

  int64_t sent_bytes() const { return sent_bytes_; }

  v1::Upload run(const Client& client) {
    for (int round = 0; round < kMostRounds; ++round) {
      Contents::Wanted wanted;
      v1::Upload upload;
      const auto gather = [&](const v1::CreateUploadResponse& answer) {
        for (const v1::MissingBlob& blob : answer.missing()) wanted.emplace(blob.sha256(), blob.offset());
        if (answer.has_upload()) upload = answer.upload();
      };
      client.create_upload(request_, gather, stop_);
      if (upload.finished()) return upload;
      const auto write_all = [&](const Client::BlobWriter& write) { write_blobs(wanted, write); };
      const v1::UploadBlobsResponse answer = client.upload_blobs(write_all, stop_);
      // One that was resumed may have had a bad start, and is sent whole in the next round.
      for (const std::string& sha256 : answer.mismatched()) {
        const auto file = std::ranges::find(contents_.files(), sha256, &ListedFile::sha256);
        if (file != contents_.files().end() && wanted[sha256] == 0) refuse_changed(contents_.place_of(*file));
      }
    }
    fail(ErrorCode::kFailedPrecondition, "the daemon still lacks files after {} tries; is the upload being deleted?",
         kMostRounds);
  }

 private:
  struct CallEnded : std::exception {};

  void write_blobs(Contents::Wanted wanted, const Client::BlobWriter& write) {
    v1::UploadBlobsRequest message;
    size_t held = 0;
    const auto add = [&](const ListedFile& blob, int64_t offset, std::string_view piece) {
      v1::FilePart& part = *message.add_blobs();
      part.set_path(fmt::format("{}-{}", blob.sha256, blob.bytes));
      part.set_offset(offset);
      part.mutable_data()->assign(piece);
      held += part.ByteSizeLong();
      if (held < kMessageBytes) return;
      if (!write(std::exchange(message, {}))) throw CallEnded();
      held = 0;
    };
    try {
      for (int index = 0; const std::string& page : pages_) {
        const std::string& sha256 = request_.pages(index++);
        if (wanted.erase(sha256) > 0) add({.sha256 = sha256, .bytes = std::ssize(page)}, 0, page);
      }
      if (!wanted.empty()) write_files(std::move(wanted), add);
      write(message);
    } catch (const CallEnded&) {
      return;  // The call's status tells why.
    }
  }

  void write_files(Contents::Wanted wanted, const Contents::Take& add) {
    int64_t total = 0;
    Contents::Wanted uncounted = wanted;
    for (const ListedFile& file : contents_.files()) {
      if (const auto missing = uncounted.extract(file.sha256)) total += file.bytes - missing.mapped();
    }
    ByteProgress progress("sending", stop_);
    const int64_t earlier = sent_bytes_;
    contents_.read(std::move(wanted), [&](const ListedFile& file, int64_t offset, std::string_view piece) {
      add(file, offset, piece);
      sent_bytes_ += std::ssize(piece);
      progress.update(sent_bytes_ - earlier, total);
    });
  }

  const Contents& contents_;
  std::stop_token stop_;
  std::vector<std::string> pages_;
  v1::CreateUploadRequest request_;
  int64_t sent_bytes_ = 0;
};

}  // namespace

bool Sender::unpacks(const fs::path& path) const {
  if (!is_file(path)) return false;
  if (unpack_) return *unpack_;
  return is_archive(path.native()) && !about(path.native(), [&] { return is_shard(File::open(path, O_RDONLY)); });
}

Sender::Unpacked Sender::send_archive(const fs::path& path) const {
  Unpacked sent;
  const auto hash = [&](const Meter& meter) {
    std::unique_ptr<Contents> contents =
        about(path.native(), [&] { return archive_contents(File::open(path, O_RDONLY), meter); });
    sent.dropped_folder = contents->dropped_folder();
    return contents;
  };
  sent.upload = send(hash, path.filename());
  return sent;
}

v1::Upload Sender::send_path(const fs::path& path) const {
  if (unpacks(path)) return send_archive(path).upload;
  if (!unpack_ && is_archive(path.native()) && is_file(path)) {
    print_note("{} is a WebDataset shard, and is sent as it is", printable(path.filename().native()));
  }
  Selection selection = new_selection();
  selection.add_named(path);
  v1::Upload upload = send(selection, path.filename());
  upload.set_uri(uri_inside(upload, selection.suffix_of(path)));
  return upload;
}

v1::Upload Sender::send(const Selection& selection, const std::string& source) const {
  for (const std::string& note : selection.notes()) print_note_text(printable(note));
  return send([&](const Meter& meter) { return selection.contents(meter); }, source);
}

v1::Upload Sender::send(const std::function<std::unique_ptr<Contents>(const Meter&)>& hash,
                        const std::string& source) const {
  const Interrupt interrupt;
  const std::stop_token stop = interrupt.token();
  // Hashing may take minutes, so first ask after a page that nobody has, to learn whether the daemon takes uploads.
  v1::CreateUploadRequest probe;
  probe.add_pages(Sha256::of(""));
  connection_.call([&](const Client& client) { client.create_upload(probe, [](const auto&) {}, stop); });

  std::unique_ptr<Contents> contents;
  {
    ByteProgress progress("reading", stop);
    contents = hash(std::bind_front(&ByteProgress::update, &progress));
  }
  Transfer transfer(*contents, source, stop);
  v1::Upload upload = connection_.follow([&](const Client& client) { return transfer.run(client); }, stop);
  print_note("uploaded {}: {} file{}, {}, of which {} had to be sent", printable(source), upload.files(),
             upload.files() == 1 ? "" : "s", format_bytes(upload.bytes()), format_bytes(transfer.sent_bytes()));
  return upload;
}

fs::path local_path(const fs::path& folder, const fs::path& path) {
  fs::path whole;
  for (const fs::path& name : folder / path) {
    whole /= name;
    if (name == ".." && is_folder(whole)) whole = fs::canonical(whole);
  }
  return normal_join(whole, "");
}

std::string uri_inside(const v1::Upload& upload, const std::string& suffix) {
  if (valid_utf8(suffix) != suffix) refuse("a job cannot name {:?}, which is not UTF-8; rename it", suffix);
  return upload.uri() + suffix;
}

}  // namespace traind::trainctl

#include "server/uploads/upload_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "base/upload_listing.h"
#include "base/upload_uri.h"
#include "proto/uploads.h"
#include "server/store/upload_owners.h"
#include "server/uploads/disk_room.h"
#include "server/uploads/upload_catalogue.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kMaxSourceBytes = 255;
constexpr int kMissingPerMessage = 4096;
constexpr int kMaxMismatched = 1000;
// Copies of a missing file take room once. Only so many large ones are told apart, which bounds the memory.
constexpr int64_t kLargeFileBytes = 1 << 20;
constexpr size_t kLargeFilesCounted = 100'000;

void check_source(const std::string& source) {
  if (source.size() > kMaxSourceBytes)
    refuse("source has {} bytes, and the limit is {}", source.size(), kMaxSourceBytes);
}

// One call of CreateUpload. It holds one page of the listing at a time, and reads them all for each step.
class Assembly {
 public:
  Assembly(UploadCatalogue& catalogue, const v1::CreateUploadRequest& request, const Caller& caller,
           const UploadStore::Check& check_wanted, const Sink<v1::CreateUploadResponse>& send)
      : catalogue_(catalogue),
        blobs_(catalogue.blobs()),
        request_(request),
        caller_(caller),
        check_wanted_(check_wanted),
        send_(send),
        key_(owner_key(caller.name)),
        room_(catalogue.folder(), catalogue.store()) {}

  void run() {
    for (const std::string& page : request_.pages()) {
      if (!blobs_.read({key_, page}, kMaxListingPageBytes)) report_missing(page, kMaxListingPageBytes);
      pulse();
    }
    if (is_complete_) assemble();
    send_(answer_);
  }

 private:
  void assemble() {
    Listing listing = read_listing([](const ListedFile&) {});
    const UploadRecord record(catalogue_.folder().uploads(), key_, listing.finish());
    std::optional<v1::Upload> upload = catalogue_.reuse(record);
    if (!upload) {
      find_missing_files(listing);
      begin(record, listing);
      if (!is_complete_) return;
      finish(record);
      upload = catalogue_.reuse(record);
      if (!upload) fail(ErrorCode::kFailedPrecondition, "the upload was deleted meanwhile; send it again");
    }
    caller_.record("", upload->uri());
    *answer_.mutable_upload() = *upload;
  }

  Listing read_listing(const std::function<void(const ListedFile&)>& take) {
    Listing listing;
    for (const std::string& name : request_.pages()) {
      const std::optional<std::string> page = blobs_.read({key_, name}, kMaxListingPageBytes);
      if (!page) fail(ErrorCode::kFailedPrecondition, "the upload was deleted meanwhile; send it again");
      listing.add_page(*page, [&](const ListedFile& file) {
        take(file);
        pulse();
      });
    }
    return listing;
  }

  void find_missing_files(const Listing& listing) {
    int64_t bytes = 0;
    int64_t files = listing.folders();
    std::unordered_set<std::string> large;
    read_listing([&](const ListedFile& file) {
      if (file.bytes == 0) {
        ++files;
      } else if (const std::optional<int64_t> size = blobs_.find({key_, file.sha256})) {
        if (*size != file.bytes) refuse("{:?} is listed with {} bytes, and has {}", file.path, file.bytes, *size);
      } else if (!large.contains(file.sha256)) {
        if (file.bytes >= kLargeFileBytes && large.size() < kLargeFilesCounted) large.insert(file.sha256);
        bytes += file.bytes - report_missing(file.sha256, file.bytes);
        ++files;
      }
    });
    room_.require(bytes, files);
  }

  // Returns the bytes that have arrived.
  int64_t report_missing(const std::string& sha256, int64_t most_bytes) {
    is_complete_ = false;
    v1::MissingBlob& blob = *answer_.add_missing();
    blob.set_sha256(sha256);
    blob.set_offset(std::min(blobs_.received_bytes({key_, sha256}), most_bytes));
    return blob.offset();
  }

  void begin(const UploadRecord& record, const Listing& listing) {
    v1::Upload description;
    description.set_uri(std::string(kUploadScheme) + record.name());
    description.set_files(listing.files());
    description.set_bytes(listing.bytes());
    description.set_owner(caller_.name);
    description.set_source(request_.source());
    std::vector<fs::path> pages;
    pages.reserve(request_.pages_size());
    for (const std::string& page : request_.pages()) pages.push_back(blobs_.path({key_, page}));
    catalogue_.begin(record, description, pages);
  }

  // It makes only folders and links to regular files, so no path can lead outside.
  void finish(const UploadRecord& record) {
    const Workspace workspace(catalogue_.folder());
    const fs::path draft = workspace.path() / "files";
    fs::path made;
    read_listing([&](const ListedFile& file) {
      const fs::path place = draft / file.path;
      if (place.parent_path() != made) fs::create_directories(made = place.parent_path());
      if (file.bytes > 0) {
        blobs_.link({key_, file.sha256}, place, [&] { room_.require(file.bytes); });
      } else if (!file.is_folder()) {
        File::open(place, O_WRONLY | O_CREAT | O_EXCL, 0600);
      }
    });
    // One call makes all the blobs and links durable, however many they are.
    if (::syncfs(File::open(draft, O_RDONLY | O_DIRECTORY).descriptor()) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot sync the upload");
    }
    check_wanted_();
    if (catalogue_.finish(record, draft)) return;
    // Another owner has sent the same files, so this one's copies can go.
    read_listing([&](const ListedFile& file) {
      std::error_code unshared;
      if (file.bytes == 0) return;
      fs::create_hard_link(record.files() / file.path, workspace.path() / "shared", unshared);
      if (!unshared) blobs_.put({key_, file.sha256}, workspace.path() / "shared");
    });
  }

  // Sends what has gathered, or else an empty message now and then, so that no proxy cuts the stream.
  void pulse() {
    const auto now = std::chrono::steady_clock::now();
    if (answer_.missing_size() < kMissingPerMessage && now < next_message_) return;
    check_wanted_();
    send_(std::exchange(answer_, {}));
    next_message_ = now + 2s;
  }

  UploadCatalogue& catalogue_;
  BlobStore& blobs_;
  const v1::CreateUploadRequest& request_;
  const Caller& caller_;
  const UploadStore::Check& check_wanted_;
  const Sink<v1::CreateUploadResponse>& send_;
  const std::string key_;
  DiskRoom room_;
  v1::CreateUploadResponse answer_;
  bool is_complete_ = true;
  std::chrono::steady_clock::time_point next_message_ = std::chrono::steady_clock::now() + 2s;
};

// Writes the files of one call into a folder, under their numbers.
class IncomingFiles {
 public:
  IncomingFiles(fs::path folder, DiskRoom& room) : folder_(std::move(folder)), room_(room) {}

  void add(const v1::FilePart& part) {
    if (part.offset() == 0) {
      begin_file(part.path());
    } else if (files_.empty() || part.path() != files_.back().path || part.offset() != files_.back().bytes) {
      refuse("the part of {:?} at byte {} does not follow on from the one before", part.path().substr(0, 200),
             part.offset());
    }
    room_.require(std::ssize(part.data()));
    files_.back().bytes += std::ssize(part.data());
    file_.write(std::as_bytes(std::span(part.data())));
    hash_.add(part.data());
  }

  // Checks the files as a whole, moves them and their listing into the store, and returns the pages' hashes.
  std::vector<std::string> store(BlobStore& blobs, const std::string& key) {
    end_file();
    std::vector<const ListedFile*> sorted;
    sorted.reserve(files_.size());
    for (const ListedFile& file : files_) sorted.push_back(&file);
    std::ranges::sort(sorted, {}, &ListedFile::path);
    Listing listing;
    PageCutter cutter(sorted.size());
    for (const ListedFile* file : sorted) {
      listing.add(*file);
      cutter.add(*file);
    }
    listing.finish();
    for (size_t index = 0; const ListedFile& file : files_) {
      const fs::path place = folder_ / std::to_string(index++);
      if (file.bytes > 0 && !blobs.find({key, file.sha256})) blobs.put({key, file.sha256}, place);
    }
    std::vector<std::string> pages;
    for (const std::string& page : cutter.finish()) {
      pages.push_back(Sha256::of(page));
      BlobStore::Writer(blobs, {key, pages.back()}, std::ssize(page)).write(0, page);
    }
    return pages;
  }

 private:
  void begin_file(const std::string& path) {
    end_file();
    check_upload_path(path);
    if (std::ssize(files_) == kMaxFilesInOneCall) {
      refuse("one call takes at most {} files; send more with `trainctl upload`", kMaxFilesInOneCall);
    }
    file_ = File::open(folder_ / std::to_string(files_.size()), O_WRONLY | O_CREAT | O_EXCL, 0600);
    files_.push_back({.path = path});
  }

  void end_file() {
    if (!files_.empty()) files_.back().sha256 = std::exchange(hash_, {}).finish();
  }

  fs::path folder_;
  DiskRoom& room_;
  std::vector<ListedFile> files_;
  File file_;
  Sha256 hash_;
};

// From "SHA256-BYTES".
std::pair<std::string, int64_t> parse_blob_path(const std::string& path) {
  const size_t dash = std::min(path.find('-'), path.size());
  const std::optional<int64_t> bytes = parse_count(std::string_view(path).substr(std::min(dash + 1, path.size())));
  if (!Sha256::is_digest(path.substr(0, dash)) || !bytes || *bytes > kMaxListedBytes) {
    refuse("the blob {:?} is not named \"SHA256-BYTES\", in lowercase hex and with at most {}", path.substr(0, 200),
           format_bytes(kMaxListedBytes));
  }
  return {path.substr(0, dash), *bytes};
}

}  // namespace

UploadStore::UploadStore(const StateFolder& folder, const Store& store)
    : catalogue_(std::make_unique<UploadCatalogue>(folder, store)) {}

UploadStore::~UploadStore() = default;

void UploadStore::create(const v1::CreateUploadRequest& request, const Caller& caller, const Check& check_wanted,
                         const Sink<v1::CreateUploadResponse>& send) {
  check_source(request.source());
  if (request.pages_size() > kMaxListingPages) {
    refuse("the listing has {} pages, and the limit is {}", request.pages_size(), kMaxListingPages);
  }
  if (!std::ranges::all_of(request.pages(), Sha256::is_digest)) refuse("each of pages is a SHA-256 in lowercase hex");
  try {
    Assembly(*catalogue_, request, caller, check_wanted, send).run();
  } catch (const Error& error) {
    // The listing of a refused upload is of no more use.
    if (error.code() != ErrorCode::kInvalidArgument && error.code() != ErrorCode::kResourceExhausted) throw;
    const std::string key = owner_key(caller.name);
    for (const std::string& page : request.pages()) catalogue_->blobs().release({key, page}, {});
    throw;
  }
}

v1::UploadBlobsResponse UploadStore::add_blobs(const Source<v1::UploadBlobsRequest>& receive, const Caller& caller,
                                               const Check& check_wanted) {
  const std::string key = owner_key(caller.name);
  DiskRoom room(catalogue_->folder(), catalogue_->store());
  v1::UploadBlobsResponse answer;
  std::optional<BlobStore::Writer> writer;
  std::string open_path;
  for (v1::UploadBlobsRequest request; receive(request); check_wanted()) {
    for (const v1::FilePart& part : request.blobs()) {
      const auto [sha256, bytes] = parse_blob_path(part.path());
      if (part.offset() < 0 || part.offset() > bytes - std::ssize(part.data())) {
        refuse("the part of the blob {} at byte {} lies outside it", part.path(), part.offset());
      }
      if (part.path() != open_path) writer.emplace(catalogue_->blobs(), BlobName{key, sha256}, bytes);
      open_path = part.path();
      room.require(std::ssize(part.data()));
      if (!writer->write(part.offset(), part.data()) && answer.mismatched_size() < kMaxMismatched) {
        answer.add_mismatched(sha256);
      }
    }
  }
  return answer;
}

v1::Upload UploadStore::add_files(const Source<v1::UploadDataRequest>& receive, const Caller& caller,
                                  const Check& check_wanted) {
  const Workspace workspace(catalogue_->folder());
  DiskRoom room(catalogue_->folder(), catalogue_->store());
  IncomingFiles incoming(workspace.path(), room);
  v1::CreateUploadRequest creation;
  bool is_first = true;
  for (v1::UploadDataRequest request; receive(request); check_wanted()) {
    if (std::exchange(is_first, false)) creation.set_source(request.source());
    check_source(creation.source());
    for (const v1::FilePart& part : request.files()) incoming.add(part);
  }
  check_wanted();  // A stream also ends when its caller leaves.
  for (const std::string& page : incoming.store(catalogue_->blobs(), owner_key(caller.name))) creation.add_pages(page);
  v1::Upload upload;
  create(creation, caller, check_wanted, [&](const v1::CreateUploadResponse& answer) { upload = answer.upload(); });
  if (!upload.finished()) fail(ErrorCode::kFailedPrecondition, "the upload was deleted meanwhile; send it again");
  return upload;
}

v1::UploadedModel UploadStore::add_model(const Source<v1::UploadModelRequest>& receive, const Caller& caller,
                                         const Check& check_wanted) {
  int64_t bytes = 0;
  const auto receive_file = [&](v1::UploadDataRequest& request) {
    v1::UploadModelRequest next;
    while (next.data().empty() && receive(next)) check_wanted();
    if (next.data().empty()) {
      check_wanted();
      if (bytes == 0) refuse("the upload is empty; send the bytes of an ONNX file");
      return false;
    }
    request.Clear();
    request.set_source(kUploadedModelFile);
    v1::FilePart& part = *request.add_files();
    part.set_path(kUploadedModelFile);
    part.set_offset(std::exchange(bytes, bytes + std::ssize(next.data())));
    part.set_data(std::move(*next.mutable_data()));
    if (bytes > kMaxModelBytes) {
      refuse("the model is larger than {}, which is the limit for this call; send it with `trainctl upload`",
             format_bytes(kMaxModelBytes));
    }
    return true;
  };
  v1::UploadedModel model;
  model.set_uri(add_files(receive_file, caller, check_wanted).uri());
  return model;
}

v1::ListUploadsResponse UploadStore::list(const v1::ListUploadsRequest& request, int limit) const {
  return catalogue_->list(request, limit);
}

void UploadStore::remove(const v1::DeleteUploadRequest& request, const Caller& caller) {
  catalogue_->remove(request, caller);
}

UploadStore::Hold UploadStore::claim(const v1::JobSpec& spec, const Caller& caller) {
  return catalogue_->use(spec, caller.name, /*adopts=*/caller.is_admin());
}

void UploadStore::renew(const v1::JobSpec& spec, const std::string& owner) {
  catalogue_->use(spec, owner, /*adopts=*/false);
}

}  // namespace traind

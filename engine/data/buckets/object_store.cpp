#include "engine/data/buckets/object_store.h"

#include <algorithm>
#include <set>

#include "base/utf8.h"
#include "engine/data/fingerprints.h"
#include "engine/data/parallel.h"

namespace traind {
namespace {

using Verdict = Provider::Verdict;

// One connection carries about 100 MB/s, so a long read is cut into parts.
constexpr int64_t kPartBytes = 8 << 20;
constexpr int64_t kMostPartsAtOnce = 8;
// For a reply that is malformed, or that does not match its checksum.
constexpr int kMostBadReplies = 3;

// The status and the store's own words, fit to be shown.
std::string summary_of(const HttpRequest& request, const HttpReply& reply, std::string complaint) {
  constexpr size_t kMostBytes = 240;
  for (const std::string& secret : request.secrets) {
    if (secret.empty()) continue;
    for (const std::string& form : {secret, percent_encoded(secret)}) {
      for (size_t at = 0; (at = complaint.find(form, at)) != std::string::npos; ++at) {
        complaint.replace(at, form.size(), "*");
      }
    }
  }
  complaint = valid_utf8(complaint.substr(0, kMostBytes));
  std::ranges::replace_if(complaint, [](unsigned char letter) { return letter < ' '; }, ' ');
  return fmt::format("HTTP {}{}{}", reply.status, complaint.empty() ? "" : ", ", complaint);
}

// Runs `read`, again if what it has asked for is malformed.
template <typename Read>
auto until_well_formed(Retries& retries, const Read& read) {
  for (int tries = 1;; ++tries) {
    try {
      return read();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDataLoss) throw;
      if (tries == kMostBadReplies) retries.give_up(fmt::format("{}; check the daemon's endpoint", error.what()));
      retries.wait(error.what());
    }
  }
}

[[noreturn]] void fail_changed(const BucketUri& uri, std::string_view how) {
  fail(ErrorCode::kFailedPrecondition,
       "{} was {} while the job read it; put it back and resume the job, or submit a new job with resume_from",
       uri.text(), how);
}

}  // namespace

class ObjectStore::Object final : public FileContents {
 public:
  Object(std::shared_ptr<ObjectStore> store, BucketUri uri, ObjectInfo info)
      : store_(std::move(store)), uri_(std::move(uri)), info_(std::move(info)) {}

  int64_t size() const override { return info_.bytes; }
  // Only an MD5 is known to differ between any two objects. It also stays if the same bytes are put back.
  uint64_t version() const override { return hash_of(info_.md5.empty() ? store_->identity(uri_, info_) : info_.md5); }

  void read_at(int64_t offset, std::span<std::byte> into) const override {
    if (into.empty()) return;
    if (std::ssize(into) == info_.bytes) return read_whole(into);
    Checksum checksum = fetch(offset, into);
    const std::scoped_lock lock(mutex_);
    if (offset == 0) {
      check_.emplace(std::move(checksum));
      checked_bytes_ = 0;
    }
    if (!check_ || offset > checked_bytes_ || offset + std::ssize(into) <= checked_bytes_) return;
    check_->add(into.subspan(checked_bytes_ - offset));
    checked_bytes_ = offset + std::ssize(into);
    // The earlier parts have been used, so only another attempt can read it again.
    if (checked_bytes_ == info_.bytes && !check_->matches()) fail_mismatch(ErrorCode::kUnavailable);
  }

 private:
  Checksum fetch(int64_t offset, std::span<std::byte> into) const {
    const int64_t parts = std::max<int64_t>(std::ssize(into) / kPartBytes, 1);
    Checksum checksum;
    for_each_index(parts, static_cast<int>(std::min(parts, kMostPartsAtOnce)), [&](int64_t part) {
      const std::span rest = into.subspan(part * kPartBytes);
      Checksum own =
          store_->fetch(uri_, info_, offset + part * kPartBytes, part + 1 < parts ? rest.first(kPartBytes) : rest);
      if (part == 0) checksum = std::move(own);
    });
    return checksum;
  }

  void read_whole(std::span<std::byte> into) const {
    for (int tries = 0; tries < kMostBadReplies; ++tries) {
      ChecksumCheck check(fetch(0, into));
      check.add(into);
      if (check.matches()) return;
    }
    fail_mismatch(ErrorCode::kDataLoss);
  }

  [[noreturn]] void fail_mismatch(ErrorCode code) const {
    constexpr std::string_view kOtherCause =
        ", or if this store's ETags are not MD5s, start traind with AWS_RESPONSE_CHECKSUM_VALIDATION=when_required";
    throw ChecksumMismatch(code, fmt::format("{} does not match the checksum that its store gives; upload it again{}",
                                             uri_.text(), uri_.scheme == "s3" ? kOtherCause : ""));
  }

  const std::shared_ptr<ObjectStore> store_;
  const BucketUri uri_;
  const ObjectInfo info_;
  mutable std::mutex mutex_;
  // Of the bytes that have been read in order from the start.
  mutable std::optional<ChecksumCheck> check_;
  mutable int64_t checked_bytes_ = 0;
};

ObjectStore::ObjectStore(const BucketUri& uri, RetrySeconds patience) : link_{patience} {
  try {
    provider_ = uri.scheme == "s3" ? make_s3_provider() : make_gcs_provider();
  } catch (const Error& error) {
    Retries(link_, uri.text()).give_up(error.what());
  }
}

HttpReply ObjectStore::ask(const BucketUri& uri, Retries& retries, const std::function<HttpRequest()>& make,
                           const HttpSink& sink) {
  bool was_misdirected = false;
  bool was_refused = false;
  while (true) {
    HttpRequest request = make();
    try {
      provider_->authorise(request, retries);
    } catch (const Error& error) {
      retries.give_up(error.what());
    }
    std::optional<HttpReply> reply = retries.send(request, sink);
    if (!reply) continue;
    const bool is_answer = reply->is_success() || reply->status == 412 || reply->status == 416;
    const Verdict verdict = is_answer ? Verdict{Verdict::kAbsent} : provider_->judge(uri.bucket, request, *reply);
    if (verdict.kind == Verdict::kAbsent) {
      link_.has_answered = true;
      return std::move(*reply);
    }
    const std::string summary = summary_of(request, *reply, verdict.complaint);
    if (verdict.kind == Verdict::kMayPass) {
      retries.wait(summary);
    } else if (verdict.kind == Verdict::kKeysRefused) {
      if (std::exchange(was_refused, true)) {
        retries.give_up(fmt::format("its store refuses the keys from {} ({}); they are wrong, or have expired",
                                    verdict.advice, summary));
      }
      provider_->forget_credentials();
    } else if (verdict.kind == Verdict::kDenied) {
      fail(ErrorCode::kPermissionDenied, "the store denies access to {} ({}); {}", uri.text(), summary, verdict.advice);
    } else if (verdict.kind != Verdict::kMisdirected || std::exchange(was_misdirected, true)) {
      const std::string advice =
          reply->status / 100 == 3 ? "no redirect is followed, so give the daemon the right endpoint" : verdict.advice;
      retries.give_up(advice.empty() ? summary : fmt::format("{}; {}", summary, advice));
    }
  }
}

void ObjectStore::list(const BucketUri& folder, const std::string& prefix, int most,
                       const std::function<bool(ListingPage&)>& take) {
  std::set<uint64_t> tokens;
  for (std::string token;;) {
    Retries retries(link_, folder.text());
    ListingPage page = until_well_formed(retries, [&] {
      const HttpReply reply =
          ask(folder, retries, [&] { return provider_->listing(folder.bucket, prefix, token, most); });
      if (reply.status == 404) fail(ErrorCode::kNotFound, "there is no bucket {}://{}", folder.scheme, folder.bucket);
      return provider_->parse_listing(reply);
    });
    token = page.next_token;
    if (!take(page) || token.empty()) return;
    if (!tokens.insert(hash_of(token)).second) retries.give_up("the pages of its store's listing go in a circle");
  }
}

std::optional<ObjectInfo> ObjectStore::describe(const BucketUri& uri) {
  Retries retries(link_, uri.text());
  // The one byte that was asked for is taken, so that the connection can be used again.
  const HttpSink drop = [](const HttpReply& reply, std::span<const std::byte>) { return reply.status == 206; };
  return until_well_formed(retries, [&]() -> std::optional<ObjectInfo> {
    const HttpReply reply = ask(
        uri, retries, [&] { return provider_->description(uri); }, provider_->describes_by_headers() ? drop : nullptr);
    if (reply.status == 404) return std::nullopt;
    return provider_->parse_description(uri, reply);
  });
}

Checksum ObjectStore::fetch(const BucketUri& uri, const ObjectInfo& object, int64_t offset, std::span<std::byte> into) {
  Retries retries(link_, uri.text());
  Checksum checksum;
  // Where in the object the reply's next byte lies. Unknown until the reply has begun.
  std::optional<int64_t> position;

  // Each try asks only for what is still missing.
  const auto make = [&] {
    position.reset();
    HttpRequest request = provider_->download(uri.bucket, object);
    // S3 gives its checksums only where no range is asked for.
    if (std::ssize(into) < object.bytes) {
      const int64_t first = std::min(offset, object.bytes - 1);
      request.headers.push_back(
          fmt::format("Range: bytes={}-{}", first, std::max(first, offset + std::ssize(into) - 1)));
    }
    return request;
  };
  const auto begin = [&](const HttpReply& reply) {
    // A server may ignore the range, and send all.
    const std::optional<ContentRange> range =
        reply.status == 206 ? parse_content_range(reply.header("content-range")) : ContentRange{0, object.bytes};
    if (!range || range->first > offset) fail(ErrorCode::kDataLoss, "the store sent another range than was asked for");
    const std::string pin = provider_->pin_of(reply);
    if (range->total != object.bytes || (!pin.empty() && !object.pin.empty() && pin != object.pin)) {
      fail_changed(uri, "changed");
    }
    if (checksum.kind == Checksum::Kind::kNone) checksum = provider_->checksum_of(object, reply);
    return range->first;
  };
  const auto take = [&](const HttpReply& reply, std::span<const std::byte> bytes) {
    if (!position) position = begin(reply);
    const int64_t skipped = std::clamp<int64_t>(offset - *position, 0, std::ssize(bytes));
    const int64_t count = std::min(std::ssize(bytes) - skipped, std::ssize(into));
    std::ranges::copy(bytes.subspan(skipped, count), into.begin());
    *position += std::ssize(bytes);
    offset += count;
    into = into.subspan(count);
    if (count > 0) retries.note_progress();
    return *position <= offset;
  };
  while (!into.empty()) {
    const int64_t before = offset;
    const HttpReply reply = until_well_formed(retries, [&] { return ask(uri, retries, make, take); });
    if (!reply.is_success()) fail_changed(uri, reply.status == 404 ? "deleted" : "changed");
    if (offset == before) retries.wait("its reply was empty");
  }
  return checksum;
}

std::shared_ptr<const FileContents> ObjectStore::open(const BucketUri& uri, ObjectInfo object) {
  return std::make_shared<Object>(shared_from_this(), uri, std::move(object));
}

std::string ObjectStore::identity(const BucketUri& uri, const ObjectInfo& object) const {
  return fmt::format("{} {} {} {} {} {}", uri.scheme, provider_->endpoint(), uri.bucket, object.bytes, object.pin,
                     object.key);
}

}  // namespace traind

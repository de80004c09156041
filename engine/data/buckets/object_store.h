#pragma once

#include "base/file.h"
#include "engine/data/buckets/provider.h"

namespace traind {

// S3 or Cloud Storage, with retries. Thread-safe, and to be owned by a shared_ptr.
// A store that stays away or refuses the keys is an outage (outage.h). What the keys do not allow throws
// kPermissionDenied, and a bucket that is not there kNotFound.
class ObjectStore : public std::enable_shared_from_this<ObjectStore> {
 public:
  // For the scheme of `uri`. `patience` is that of StoreLink.
  ObjectStore(const BucketUri& uri, RetrySeconds patience);

  // Gives `take` the pages of what lies directly under the prefix, with at most `most` entries each, while it wants
  // more.
  void list(const BucketUri& folder, const std::string& prefix, int most,
            const std::function<bool(ListingPage&)>& take);
  // Empty if there is no such object.
  std::optional<ObjectInfo> describe(const BucketUri& uri);

  // Makes no request. A read throws kFailedPrecondition once the object is another, or gone. Its checksum is verified
  // when it is read whole, at once or in order.
  std::shared_ptr<const FileContents> open(const BucketUri& uri, ObjectInfo object);
  // Names the store, the object and its version.
  std::string identity(const BucketUri& uri, const ObjectInfo& object) const;

 private:
  class Object;

  // Sends what `make` gives until there is a success, or a reply that the object is absent, is another or lacks the
  // range.
  HttpReply ask(const BucketUri& uri, Retries& retries, const std::function<HttpRequest()>& make,
                const HttpSink& sink = {});
  // Fills `into` with one request if nothing goes wrong, and gives the checksum of the whole object.
  Checksum fetch(const BucketUri& uri, const ObjectInfo& object, int64_t offset, std::span<std::byte> into);

  StoreLink link_;
  std::unique_ptr<Provider> provider_;
};

}  // namespace traind

#pragma once

#include <memory>

#include "base/bucket_uri.h"
#include "engine/data/buckets/checksum.h"
#include "engine/data/buckets/replies.h"
#include "engine/data/buckets/retries.h"

namespace traind {

// One provider's API: how its requests are written, and what its replies mean. Thread-safe.
class Provider {
 public:
  // What a reply that is no success says.
  struct Verdict {
    enum Kind {
      kAbsent,
      // The request is to be sent again: after a wait, or now that the provider knows the bucket's region.
      kMayPass,
      kMisdirected,
      // The keys are unknown or have expired, or else they are good and do not allow this.
      kKeysRefused,
      kDenied,
      kOther,
    };
    Kind kind;
    // The store's own words, which may repeat a secret.
    std::string complaint;
    std::string advice;
  };

  virtual ~Provider() = default;

  // Differs between stores that may have buckets of one name.
  virtual std::string endpoint() const = 0;

  // For at most `most` of what lies directly under the prefix.
  virtual HttpRequest listing(const std::string& bucket, const std::string& prefix, const std::string& token,
                              int most) const = 0;
  virtual ListingPage parse_listing(const HttpReply& reply) const = 0;

  virtual HttpRequest description(const BucketUri& uri) const = 0;
  // Whether the reply's body is the object's, so that it need not be read.
  virtual bool describes_by_headers() const = 0;
  virtual ObjectInfo parse_description(const BucketUri& uri, const HttpReply& reply) const = 0;

  // For all of this version of the object. The caller may add a range.
  virtual HttpRequest download(const std::string& bucket, const ObjectInfo& object) const = 0;
  // Of the version that the reply to a download is from. Empty if it does not say.
  virtual std::string pin_of(const HttpReply& reply) const = 0;
  virtual Checksum checksum_of(const ObjectInfo& object, const HttpReply& reply) const = 0;

  // Adds the credentials, if there are any. Fetching them spends the request's own retries.
  virtual void authorise(HttpRequest& request, Retries& retries) = 0;
  // The next request reads or fetches them anew.
  virtual void forget_credentials() = 0;
  virtual Verdict judge(const std::string& bucket, const HttpRequest& request, const HttpReply& reply) = 0;
};

// Both read their settings from the environment, and throw kFailedPrecondition if those are wrong.
std::unique_ptr<Provider> make_s3_provider();
std::unique_ptr<Provider> make_gcs_provider();

// Where the bucket's objects are, without a slash at the end. With no `endpoint`, that is at AWS.
std::string s3_bucket_url(const std::string& endpoint, const std::string& region, const std::string& bucket);

}  // namespace traind

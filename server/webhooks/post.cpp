#include "server/webhooks/post.h"

#include <memory>

#include "base/error.h"
#include "base/http/certificates.h"
#include "base/http/retry.h"

namespace traind {
namespace {

constexpr long kTimeoutSeconds = 30;
constexpr int kPollMilliseconds = 1000;

// The status says all, so the transfer ends where the reply's body begins.
size_t refuse_body(const char* /*data*/, size_t /*one*/, size_t /*count*/, void* /*unused*/) {
  return CURL_WRITEFUNC_ERROR;
}

// curl_easy_perform() could not be interrupted.
CURLcode perform_until(CURL* curl, const std::stop_token& stop) {
  const std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi(curl_multi_init(), curl_multi_cleanup);
  const std::stop_callback wake(stop, [&] { curl_multi_wakeup(multi.get()); });
  curl_multi_add_handle(multi.get(), curl);
  int running = 1;
  while (!stop.stop_requested() && curl_multi_perform(multi.get(), &running) == CURLM_OK && running > 0) {
    curl_multi_poll(multi.get(), nullptr, 0, kPollMilliseconds, nullptr);
  }
  int left = 0;
  const CURLMsg* done = curl_multi_info_read(multi.get(), &left);
  const CURLcode result = done != nullptr ? done->data.result : CURLE_ABORTED_BY_CALLBACK;
  curl_multi_remove_handle(multi.get(), curl);
  return result;
}

}  // namespace

PostResult post_json(const std::string& url, const std::string& delivery_id, const std::string& body,
                     const std::stop_token& stop) {
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  curl_slist_append(headers.get(), ("Idempotency-Key: " + delivery_id).c_str());
  curl_slist_append(headers.get(), "Expect:");
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "traind/" TRAIND_VERSION);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &refuse_body);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, kTimeoutSeconds);
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // Or it would wait for a name server that does not answer.
  trust_certificates_of_environment(curl);

  const CURLcode result = perform_until(curl, stop);
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  // Even a bad certificate is tried again, as it is usually mended within the day.
  if (status < 200) return {PostResult::kTryAgain, curl_easy_strerror(result)};
  if (status < 300) return {PostResult::kDelivered};
  return {may_pass_status(status) ? PostResult::kTryAgain : PostResult::kRefused,
          fmt::format("HTTP status {}{}", status, status < 400 ? ", and redirects are not followed" : ""),
          retry_after(curl)};
}

}  // namespace traind

#include "base/http/certificates.h"

#include <fcntl.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"

namespace traind {

void trust_certificates_of_environment(CURL* curl) {
  std::string bundles;
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    const std::string path = environment_variable(variable);
    if (!path.empty()) bundles += about(variable, [&] { return File::open(path, O_RDONLY).read_all(); }) + "\n";
  }
  curl_blob blob{bundles.data(), bundles.size(), CURL_BLOB_COPY};
  if (!bundles.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO_BLOB, &blob);
  const std::string folder = environment_variable("SSL_CERT_DIR");
  if (!folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
}

}  // namespace traind

#pragma once

#include <curl/curl.h>

namespace traind {

// Has the handle trust what SSL_CERT_FILE, CURL_CA_BUNDLE, REQUESTS_CA_BUNDLE and SSL_CERT_DIR name.
// libcurl reads the proxy variables itself, but leaves these to programs. Throws if a file cannot be read.
void trust_certificates_of_environment(CURL* curl);

}  // namespace traind

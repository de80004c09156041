#include "server/tls.h"

#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "base/error.h"
#include "base/file.h"

namespace traind {
namespace {

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;

Bio reader_of(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// OpenSSL would otherwise ask at the terminal.
int no_passphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

}  // namespace

TlsIdentity TlsIdentity::load(const std::filesystem::path& certificate_file, const std::filesystem::path& key_file) {
  TlsIdentity identity{.chain = File::open(certificate_file, O_RDONLY).read_all(),
                       .key = File::open(key_file, O_RDONLY).read_all()};
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(
      PEM_read_bio_X509(reader_of(identity.chain).get(), nullptr, no_passphrase, nullptr), X509_free);
  if (!certificate) refuse("--tls-cert {}: it holds no certificate in PEM", certificate_file.string());
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(reader_of(identity.key).get(), nullptr, no_passphrase, nullptr), EVP_PKEY_free);
  if (!key) refuse("--tls-key {}: it holds no private key in PEM, or one with a passphrase", key_file.string());
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    refuse("--tls-key {} is not the key of --tls-cert {}", key_file.string(), certificate_file.string());
  }
  const Bio written(BIO_new(BIO_s_mem()), BIO_free);
  PEM_write_bio_X509(written.get(), certificate.get());
  identity.certificate.resize(BIO_ctrl_pending(written.get()));
  BIO_read(written.get(), identity.certificate.data(), static_cast<int>(identity.certificate.size()));
  return identity;
}

}  // namespace traind

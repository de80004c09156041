#include "client/tls.h"

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/tls_certificate_verifier.h>

namespace traind {
namespace {

namespace tls = grpc::experimental;

// The handshake proves that the daemon has the key of the certificate that it shows.
class PinnedVerifier final : public tls::ExternalCertificateVerifier {
 public:
  explicit PinnedVerifier(std::string pem) : pem_(std::move(pem)) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request, std::function<void(grpc::Status)> /*later*/,
              grpc::Status* now) override {
    *now = request->peer_cert() == pem_ ? grpc::Status::OK
                                        : grpc::Status(grpc::UNAUTHENTICATED, "it has another daemon's certificate");
    return true;
  }
  void Cancel(tls::TlsCustomVerificationCheckRequest* /*request*/) override {}

 private:
  const std::string pem_;
};

}  // namespace

std::shared_ptr<grpc::ChannelCredentials> credentials_for(const Trust& trust) {
  if (trust.kind == Trust::kNoTls) return grpc::InsecureChannelCredentials();
  if (trust.kind == Trust::kIssuers) return grpc::SslCredentials({.pem_root_certs = trust.pem});
  tls::TlsChannelCredentialsOptions options;
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(tls::ExternalCertificateVerifier::Create<PinnedVerifier>(trust.pem));
  return tls::TlsCredentials(options);
}

}  // namespace traind

#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace traind {

class Sha256 {
 public:
  Sha256();

  static std::string of(std::string_view bytes);
  // Whether `text` has the form that finish() gives.
  static bool is_digest(std::string_view text);

  void add(std::string_view bytes);
  // In lowercase hex. Nothing can be added afterwards.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace traind

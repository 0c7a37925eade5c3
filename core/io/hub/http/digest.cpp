#include <openssl/evp.h>

#include <array>

#include "core/base/error.hpp"
#include "core/io/hub/http/http.hpp"

namespace mbridge::http {
namespace {

void check(int status) {
  if (status != 1) fail("OpenSSL cannot compute the hash of a download");
}

class OpenSslDigest final : public Digest {
 public:
  explicit OpenSslDigest(const EVP_MD* algorithm) { check(EVP_DigestInit_ex(context_.get(), algorithm, nullptr)); }

  void update(std::string_view bytes) override { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size())); }

  std::string finish() override {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
    unsigned size = 0;
    check(EVP_DigestFinal_ex(context_.get(), bytes.data(), &size));
    std::string hex;
    for (unsigned i = 0; i < size; ++i) hex += fmt::format("{:02x}", bytes[i]);
    return hex;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

MBRIDGE_EXPORT Digest* mbridge_http_digest(Hash hash) {
  return new OpenSslDigest(hash == Hash::sha1 ? EVP_sha1() : EVP_sha256());
}

}  // namespace mbridge::http

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/module.hpp"

// The `http` module, which keeps libcurl and libcrypto out of jobs that need no network.
namespace mbridge::http {

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string host;                            // the last one asked. Whole URLs hold signatures, so none is reported.
  bool elsewhere = false;                      // whether that host is outside the token's origin
  std::string failure;                         // why the exchange broke off; empty if it did not
  bool transient = false;                      // whether that failure may pass
  bool was_sent = false;                       // whether any of the request left

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct Get {
  std::string url;
  std::string range;  // "first-last", or empty
  std::string token;
  std::string token_origin;  // a URL: the token goes to its scheme, host and port only
  std::string ca_file;
  std::string ca_folder;
  int timeout = 0;  // seconds to connect, and seconds of silence
  // Takes the body of a 2xx response, piece by piece. It returns false when it wants no more, and may throw.
  std::function<bool(const Response&, std::string_view)> on_body;
};

// A request to an API. The token goes to `url`, no redirect is followed, and `on_body` gets the body of any status.
// `timeout` is only for connecting.
struct Call : Get {
  std::optional<std::string> json;  // makes it a POST
  double seconds = 0;               // for all of it
  bool avoids_proxy = false;
  std::function<void()> while_waiting;  // is called several times a second, and may throw
};

enum class Hash { sha1, sha256 };

class Digest {
 public:
  virtual ~Digest() = default;
  virtual void update(std::string_view bytes) = 0;
  virtual std::string finish() = 0;  // in hexadecimal
};

using GetEntry = void(const Get&, Response&);
using CallEntry = void(const Call&, Response&);
using DigestEntry = Digest*(Hash);

// Follows redirects. Safe to call from several threads.
inline Response get(const Get& request) {
  static auto* const entry = load_module<GetEntry>("http", "mbridge_http_get");
  Response response;
  entry(request, response);
  return response;
}

inline Response call(const Call& request) {
  static auto* const entry = load_module<CallEntry>("http", "mbridge_http_call");
  Response response;
  entry(request, response);
  return response;
}

inline std::unique_ptr<Digest> make_digest(Hash hash) {
  static auto* const entry = load_module<DigestEntry>("http", "mbridge_http_digest");
  return std::unique_ptr<Digest>(entry(hash));
}

}  // namespace mbridge::http

#pragma once

#include <functional>
#include <optional>

#include "core/base/error.hpp"
#include "core/base/json.hpp"

namespace mbridge::servers {

constexpr const char* kKeyVariable = "MBRIDGE_SERVER_API_KEY";

struct ServerError : Error {
  ServerError(long status, bool was_sent, const std::string& what) : Error(what), status(status), was_sent(was_sent) {}

  // The request cannot have had any effect.
  bool was_turned_away() const { return !was_sent || status / 100 == 3 || status == 401 || status == 403; }
  bool has_ended() const { return !was_sent || (status != 0 && status != 502 && status != 504); }
  bool may_pass() const { return status == 0 || status == 408 || status == 429 || status >= 500; }

  long status;  // 0 if no whole answer came
  bool was_sent;
};

// JSON over HTTP to one server. Any thread may use it. A request fails with a ServerError unless its status is 2xx.
class Connection {
 public:
  Connection(const std::string& url, double timeout_seconds);

  const std::string& url() const { return url_; }
  bool is_local() const { return is_local_; }

  // An answer that is not JSON is null. `while_waiting` may throw to give up.
  Json get(const std::string& route) const { return call(route, std::nullopt, {}); }
  Json post(const std::string& route, const Json& body = Json::object(),
            const std::function<void()>& while_waiting = {}) const;

  // For a request that should take no time.
  Connection impatient() const;

 private:
  Json call(const std::string& route, std::optional<std::string> body,
            const std::function<void()>& while_waiting) const;
  std::string explain(long status, std::string answer) const;

  std::string url_, key_;
  bool is_local_ = false;
  double seconds_;
};

}  // namespace mbridge::servers

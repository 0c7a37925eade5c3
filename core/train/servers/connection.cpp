#include "core/train/servers/connection.hpp"

#include <algorithm>
#include <regex>

#include "core/base/interrupt.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/http/http.hpp"

namespace mbridge::servers {
namespace {

constexpr size_t kAnswerLimit = 256 << 20;
constexpr size_t kQuoteLimit = 600;
constexpr int kShortWait = 30;

// The URL is not quoted, as what is wrong with it may be a secret.
std::string root_of(const std::string& given) {
  if (given.find_first_of("@?#") != std::string::npos) {
    throw UsageError(
        fmt::format("a server's URL must hold no user, password or query. Put an API key in {}.", kKeyVariable));
  }
  std::string url(trim(given));
  if (url.find("://") == std::string::npos) url.insert(0, "http://");
  while (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  const bool is_web = url.starts_with("http://") || url.starts_with("https://");
  if (!is_web || std::ranges::any_of(url, [](unsigned char c) { return c <= ' '; }))
    throw UsageError(fmt::format("'{}' is not a server's URL, such as http://localhost:8000", given));
  return url;
}

std::string api_key() {
  std::string key(trim(environment(kKeyVariable).value_or("")));
  if (std::ranges::any_of(key, [](unsigned char c) { return c < ' ' || c > '~'; }))
    throw UsageError(fmt::format("{} holds a character that cannot go in a header", kKeyVariable));
  return key;
}

std::string message_in(const std::string& answer) {
  const Json json = Json::parse(answer, nullptr, /*allow_exceptions=*/false);
  for (const Json* holder : {&member(json, "error"), &json}) {
    for (const char* key : {"error_message", "message", "detail", "error"}) {
      if (member(*holder, key).is_string()) return member(*holder, key);
    }
  }
  return answer;
}

}  // namespace

Connection::Connection(const std::string& url, double timeout_seconds)
    : url_(root_of(url)), key_(api_key()), seconds_(timeout_seconds) {
  static const std::regex loopback(R"(https?://(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?(/.*)?)");
  is_local_ = std::regex_match(url_, loopback);
}

Connection Connection::impatient() const {
  Connection copy = *this;
  copy.seconds_ = std::min<double>(seconds_, kShortWait);
  return copy;
}

Json Connection::post(const std::string& route, const Json& body, const std::function<void()>& while_waiting) const {
  return call(route, body.dump(), while_waiting);
}

Json Connection::call(const std::string& route, std::optional<std::string> body,
                      const std::function<void()>& while_waiting) const {
  std::string answer;
  const std::string subject = fmt::format("{} {}{}", body ? "POST" : "GET", url_, route);
  http::Call request;
  request.url = url_ + route;
  request.token = key_;
  request.ca_file = environment("SSL_CERT_FILE").value_or("");
  request.ca_folder = environment("SSL_CERT_DIR").value_or("");
  request.timeout = kShortWait;
  request.on_body = [&](const http::Response&, std::string_view bytes) {
    if (answer.append(bytes).size() > kAnswerLimit)
      fail("{} answers with over {}", subject, format_bytes(kAnswerLimit));
    return true;
  };
  request.json = std::move(body);
  request.seconds = seconds_;
  request.avoids_proxy = is_local_;
  request.while_waiting = [&] {
    throw_if_interrupted();
    if (while_waiting) while_waiting();
  };
  const http::Response response = http::call(request);
  if (!response.failure.empty())
    throw ServerError(0, response.was_sent, fmt::format("{}: {}", subject, response.failure));
  if (response.status / 100 != 2) {
    throw ServerError(response.status, true,
                      fmt::format("{}: status {}: {}", subject, response.status, explain(response.status, answer)));
  }
  Json json = Json::parse(answer, nullptr, /*allow_exceptions=*/false);
  return json.is_discarded() ? Json() : json;
}

std::string Connection::explain(long status, std::string answer) const {
  if (status / 100 == 3) return "it redirects, which is not followed; give the final URL";
  if (status == 401 || status == 403)
    return fmt::format("{} {}", key_.empty() ? "it wants an API key in" : "it refuses the key in", kKeyVariable);
  answer = trim(message_in(answer));
  constexpr std::string_view hidden = "[key]";
  for (size_t at = 0; !key_.empty() && (at = answer.find(key_, at)) != std::string::npos; at += hidden.size())
    answer.replace(at, key_.size(), hidden);
  if (answer.size() > kQuoteLimit) answer.replace(kQuoteLimit, std::string::npos, "...");
  return answer;
}

}  // namespace mbridge::servers

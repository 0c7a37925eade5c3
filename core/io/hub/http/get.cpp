#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <optional>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/http/http.hpp"

namespace mbridge::http {
namespace {

constexpr int kRedirectLimit = 20;
constexpr size_t kOverheadLimit = 1'000'000;  // bytes of headers, and of a body that nobody reads
constexpr long kBufferSize = 512 << 10;

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

struct Origin {
  std::string scheme, host, port;
  bool operator==(const Origin&) const = default;
};

// By libcurl's own parser, so that it cannot disagree with where the request goes.
std::optional<Origin> web_origin(const std::string& text) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which) {
    char* value = nullptr;
    curl_url_get(url.get(), which, &value, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, decltype(&curl_free)> owner(value, curl_free);
    return lower_case(value == nullptr ? "" : value);
  };
  Origin origin{part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT)};
  if (origin.scheme != "https" && origin.scheme != "http") return std::nullopt;
  return origin;
}

bool is_transient(CURLcode code) {
  constexpr std::array codes{CURLE_COULDNT_RESOLVE_PROXY,
                             CURLE_COULDNT_RESOLVE_HOST,
                             CURLE_COULDNT_CONNECT,
                             CURLE_OPERATION_TIMEDOUT,
                             CURLE_SSL_CONNECT_ERROR,
                             CURLE_PARTIAL_FILE,
                             CURLE_GOT_NOTHING,
                             CURLE_SEND_ERROR,
                             CURLE_RECV_ERROR,
                             CURLE_HTTP2,
                             CURLE_HTTP2_STREAM};
  return std::find(codes.begin(), codes.end(), code) != codes.end();
}

// One for each thread, which keeps its connections between requests.
CURL* fresh_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  thread_local const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), curl_easy_cleanup);
  if (started != CURLE_OK || !handle) fail("libcurl cannot start");
  curl_easy_reset(handle.get());
  return handle.get();
}

// One request and its response, with no redirect followed.
class Exchange {
 public:
  Exchange(const Get& request, Response& response) : request_(request), response_(response) {}
  Exchange(const Call& call, Response& response) : request_(call), response_(response), call_(&call) {}

  // Returns where the response redirects to, if it does.
  std::optional<std::string> run(const std::string& url, bool with_token) {
    configure();
    if (with_token) add_header("Authorization: Bearer " + request_.token);
    if (call_ != nullptr) configure_call();
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_HTTPHEADER, headers_.get());
    const CURLcode code = call_ != nullptr ? perform_watched() : curl_easy_perform(curl_);
    if (thrown_) std::rethrow_exception(thrown_);
    long sent = 0;
    curl_easy_getinfo(curl_, CURLINFO_REQUEST_SIZE, &sent);
    response_.was_sent = sent > 0;
    if (code != CURLE_OK && !stopped_) {
      response_.failure = reason_[0] != '\0' ? reason_.data() : curl_easy_strerror(code);
      response_.transient = is_transient(code);
      return std::nullopt;
    }
    char* target = nullptr;
    curl_easy_getinfo(curl_, CURLINFO_REDIRECT_URL, &target);
    return target == nullptr ? std::nullopt : std::optional<std::string>(target);
  }

  ~Exchange() { curl_easy_reset(curl_); }  // the handle outlives the buffers that it was given

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    const CURLcode code = curl_easy_setopt(curl_, option, value);
    if (code != CURLE_OK) fail("libcurl refuses option {}: {}", static_cast<int>(option), curl_easy_strerror(code));
  }

  void configure() {
    set(CURLOPT_USERAGENT, fmt::format("mbridge/{}", version()).c_str());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, kBufferSize);
    set(CURLOPT_CONNECTTIMEOUT, long{request_.timeout});
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, long{request_.timeout});
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_ERRORBUFFER, reason_.data());
    set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body>);
    set(CURLOPT_WRITEDATA, this);
    if (!request_.range.empty()) set(CURLOPT_RANGE, request_.range.c_str());
    if (!request_.ca_file.empty()) set(CURLOPT_CAINFO, request_.ca_file.c_str());
    if (!request_.ca_folder.empty()) set(CURLOPT_CAPATH, request_.ca_folder.c_str());
  }

  void add_header(const std::string& line) { headers_.reset(curl_slist_append(headers_.release(), line.c_str())); }

  void configure_call() {
    set(CURLOPT_LOW_SPEED_TIME, 0L);
    set(CURLOPT_TIMEOUT_MS, static_cast<long>(std::clamp(call_->seconds * 1000, 1.0, 2e9)));
    if (call_->avoids_proxy) set(CURLOPT_PROXY, "");
    if (!call_->json) return;
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(call_->json->size()));
    set(CURLOPT_POSTFIELDS, call_->json->data());
    add_header("Content-Type: application/json");
    add_header("Expect:");
  }

  // The connection is new, which also keeps libcurl from sending a POST twice when a kept one breaks.
  CURLcode perform_watched() {
    const auto close = [this](CURLM* multi) {
      curl_multi_remove_handle(multi, curl_);
      curl_multi_cleanup(multi);
    };
    const std::unique_ptr<CURLM, decltype(close)> multi(curl_multi_init(), close);
    CURLMcode code = curl_multi_add_handle(multi.get(), curl_);
    for (int count = 0; code == CURLM_OK && (code = curl_multi_perform(multi.get(), &count)) == CURLM_OK;) {
      if (const CURLMsg* done = curl_multi_info_read(multi.get(), &count)) return done->data.result;
      if (call_->while_waiting) call_->while_waiting();
      code = curl_multi_poll(multi.get(), nullptr, 0, /*timeout_ms=*/100, nullptr);
    }
    fail("libcurl fails: {}", curl_multi_strerror(code));
  }

  // Exceptions must not unwind through libcurl.
  template <bool (Exchange::*take)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    try {
      if ((exchange.*take)({data, size})) return size;
      exchange.stopped_ = true;
    } catch (...) {
      exchange.thrown_ = std::current_exception();
    }
    return 0;
  }

  bool take_header(std::string_view line) {
    overhead_ += line.size();
    if (overhead_ > kOverheadLimit) fail("{} sends over {} of headers", response_.host, format_bytes(kOverheadLimit));
    curl_easy_getinfo(curl_, CURLINFO_RESPONSE_CODE, &response_.status);
    if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string& value = response_.headers[lower_case(line.substr(0, colon))];
      value.append(value.empty() ? "" : ", ").append(trim(line.substr(colon + 1)));
    }
    return true;
  }

  bool take_body(std::string_view bytes) {
    if (response_.status / 100 == 2 || call_ != nullptr) return request_.on_body(response_, bytes);
    overhead_ += bytes.size();
    return overhead_ <= kOverheadLimit;
  }

  const Get& request_;
  Response& response_;
  const Call* call_ = nullptr;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  CURL* curl_ = fresh_handle();
  std::array<char, CURL_ERROR_SIZE> reason_{};
  size_t overhead_ = 0;
  bool stopped_ = false;
  std::exception_ptr thrown_;
};

}  // namespace

// Redirects are followed here, as libcurl before 7.83 passes credentials on to another port or scheme of a host.
MBRIDGE_EXPORT void mbridge_http_get(const Get& request, Response& response) {
  const std::optional<Origin> trusted = web_origin(request.token_origin);
  std::optional<std::string> url = request.url;
  bool encrypted = request.token_origin.starts_with("https:");
  for (int redirects = 0; url; ++redirects) {
    const std::optional<Origin> origin = web_origin(*url);
    if (!origin) {
      response.failure = redirects == 0 ? "its address is not a valid URL" : "it redirects to no http or https URL";
    } else if (encrypted && origin->scheme != "https") {
      response.failure = "it redirects from https to plain http";
    } else if (redirects > kRedirectLimit) {
      response.failure = fmt::format("it redirects more than {} times", kRedirectLimit);
    }
    if (!response.failure.empty()) return;
    encrypted = origin->scheme == "https";
    response = {.host = origin->host, .elsewhere = origin != trusted};
    url = Exchange(request, response).run(*url, !request.token.empty() && !response.elsewhere);
  }
}

MBRIDGE_EXPORT void mbridge_http_call(const Call& request, Response& response) {
  const std::optional<Origin> origin = web_origin(request.url);
  if (!origin) {
    response.failure = "its address is not a valid http or https URL";
    return;
  }
  response.host = origin->host;
  Exchange(request, response).run(request.url, !request.token.empty());
}

}  // namespace mbridge::http

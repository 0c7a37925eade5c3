#include "core/io/hub/client.hpp"

#include <algorithm>
#include <thread>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/documents.hpp"
#include "core/io/hub/errors.hpp"
#include "core/io/hub/names.hpp"

namespace mbridge::hub {
namespace {

constexpr int kLookupAttempts = 4;
constexpr int kDownloadAttempts = 8;  // in a row, with no byte gained
constexpr int64_t kLongestPause = 300;
constexpr size_t kAnswerLimit = 32'000'000;
constexpr size_t kPageLimit = 10'000;
constexpr size_t kFileLimit = 500'000;

bool succeeded(const http::Response& response) { return response.failure.empty() && response.status / 100 == 2; }

bool may_pass(const http::Response& response) {
  return response.transient || response.status == 408 || response.status == 429 || response.status / 100 == 5;
}

std::string trouble(const http::Response& response) {
  return response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure;
}

// The hub's own form is `RateLimit: "api";r=0;t=55`.
std::optional<int64_t> requested_pause(const http::Response& response) {
  if (const auto seconds = parse_integer(response.header("retry-after"))) return seconds;
  if (response.status != 429) return std::nullopt;
  for (const std::string& field : split(response.header("ratelimit"), ';')) {
    if (trim(field).starts_with("t=")) return parse_integer(trim(field).substr(2));
  }
  return std::nullopt;
}

void pause(const http::Response& response, int failures, const std::string& subject) {
  const auto requested = requested_pause(response);
  const double seconds = requested ? std::clamp<int64_t>(*requested, 0, kLongestPause) : 0.125 * (1 << failures);
  log::write(seconds < 2 ? log::Level::debug : log::Level::warning,
             fmt::format("{}: {}; trying again in {}", subject, trouble(response), format_seconds(seconds)));
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

// From `Link: <url>; rel="next"`.
std::string next_page(const http::Response& response) {
  for (const std::string& link : split(response.header("link"), '<')) {
    const size_t end = link.find('>');
    if (end != std::string::npos && link.find("rel=\"next\"", end) != std::string::npos) return link.substr(0, end);
  }
  return "";
}

// Where in the file a body starts. A server may ignore Range, and send the whole file.
std::optional<int64_t> body_offset(const http::Response& response) {
  if (response.status != 206) return 0;
  constexpr std::string_view unit = "bytes ";
  const std::string range = response.header("content-range");
  if (!range.starts_with(unit)) return std::nullopt;
  return parse_integer(split(range.substr(unit.size()), '-').front());
}

}  // namespace

Client::Client(std::string id, bool has_fallback)
    : id_(std::move(id)), settings_(network_settings()), lookup_attempts_(has_fallback ? 1 : kLookupAttempts) {}

std::string Client::find_commit(const std::string& revision) const {
  std::string body;
  look_up(fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, id_, url_segment(revision)), revision, body);
  return parse_commit(body, "the hub's description of " + id_);
}

Listing Client::list_files(const std::string& commit) const {
  const std::string source = "the hub's list of files for " + id_;
  std::string url =
      fmt::format("{}/api/models/{}/tree/{}?recursive=true&expand=false", settings_.endpoint, id_, commit);
  Listing listing;
  for (size_t pages = 1; !url.empty(); ++pages) {
    std::string body;
    url = next_page(look_up(url, commit, body));
    parse_tree_page(body, source, listing);
    if (pages > kPageLimit || listing.size() > kFileLimit) {
      fail("{} is over the limit of {} files or {} pages", source, kFileLimit, kPageLimit);
    }
  }
  return listing;
}

void Client::read(const std::string& commit, const RepoFile& file, uint64_t begin, uint64_t end,
                  const ByteSink& sink) const {
  const std::string subject = fmt::format("{} of {}", file.path, id_);
  http::Get get = request_for(fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit, url_path(file.path)),
                              settings_.download_timeout);
  uint64_t next = begin;
  for (int failures = 0; next < end;) {
    const uint64_t asked = next;
    std::optional<uint64_t> unwanted;  // bytes at the start of the body that `sink` already has
    get.range = asked == 0 && end == file.size ? "" : fmt::format("{}-{}", asked, end - 1);
    get.on_body = [&](const http::Response& response, std::string_view bytes) {
      if (!unwanted) {
        const auto offset = body_offset(response);
        if (!offset || static_cast<uint64_t>(*offset) > asked)
          fail("{} sent the wrong part of {}", response.host, subject);
        unwanted = asked - *offset;
      }
      const size_t skipped = std::min<uint64_t>(*unwanted, bytes.size());
      *unwanted -= skipped;
      const std::string_view wanted = bytes.substr(skipped, end - next);
      sink(wanted);
      next += wanted.size();
      return skipped + wanted.size() == bytes.size();
    };
    http::Response response = http::get(get);
    if (next == end) return;
    if (succeeded(response)) {
      response.failure = fmt::format("it ends after {} of {} bytes", next, file.size);
      response.transient = true;
    }
    failures = next > asked ? 0 : failures + 1;
    if (!may_pass(response) || failures == kDownloadAttempts) refuse(response, subject, commit);
    pause(response, failures, subject);
  }
}

http::Get Client::request_for(const std::string& url, int timeout) const {
  return {.url = url,
          .token = settings_.token,
          .token_origin = settings_.endpoint,
          .ca_file = settings_.ca_file,
          .ca_folder = settings_.ca_folder,
          .timeout = timeout};
}

http::Response Client::look_up(const std::string& url, const std::string& revision, std::string& body) const {
  http::Get get = request_for(url, settings_.lookup_timeout);
  get.on_body = [&](const http::Response&, std::string_view bytes) {
    body += bytes;
    if (body.size() > kAnswerLimit) {
      fail("the hub's answer about {} is over the limit of {}", id_, format_bytes(kAnswerLimit));
    }
    return true;
  };
  for (int attempt = 1;; ++attempt) {
    body.clear();
    http::Response response = http::get(get);
    // A firewall or a login portal answers in the hub's place.
    if (succeeded(response) && response.header("content-type").starts_with("text/html")) {
      response.failure = "it answers with a web page";
    }
    if (succeeded(response)) return response;
    if (!may_pass(response) || attempt == lookup_attempts_) refuse(response, id_, revision);
    pause(response, attempt, id_);
  }
}

void Client::refuse(const http::Response& response, const std::string& subject, const std::string& revision) const {
  const std::string code = response.header("x-error-code");
  if (code == "RevisionNotFound") fail("{} has no branch, tag or commit '{}'", id_, revision);

  const std::string& token = settings_.token;
  std::string said = response.header("x-error-message");
  if (!token.empty() && said.find(token) != std::string::npos) said.clear();
  const char* token_advice = token.empty() ? "No token was sent: set HF_TOKEN, or run `hf auth login`."
                                           : "The token that was sent is invalid or gives no access to it.";
  std::string advice;
  if (!response.failure.empty()) {
    advice = " Check the network, the proxy variables and HF_ENDPOINT.";
  } else if (response.elsewhere) {
    advice = " The hub sent the request on to that server, which gets no token. Does a firewall or proxy block it?";
  } else if (code == "GatedRepo") {
    advice = fmt::format(" The model is gated: ask for access on its page. {}", token_advice);
  } else if (code != "EntryNotFound" && (response.status == 401 || response.status == 403 || response.status == 404)) {
    advice = fmt::format(" The model does not exist, or is private. {}", token_advice);
  }
  throw Unavailable(fmt::format("cannot get {} from {}: {}{}.{}", subject,
                                response.host.empty() ? "the hub" : response.host, trouble(response),
                                said.empty() ? "" : fmt::format(" ({:.300})", said), advice));
}

}  // namespace mbridge::hub

#include "core/io/hub/settings.hpp"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/open_file.hpp"

namespace mbridge::hub {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultTimeout = 10;
constexpr double kLongestTimeout = 24 * 3600;  // libcurl refuses the huge values that people write for "never"
constexpr uint64_t kTokenFileLimit = 64 << 10;

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment(name)) return value;
  }
  return std::nullopt;
}

bool is_true(const std::optional<std::string>& value) {
  const auto spellings = {"1", "on", "yes", "true"};
  return value && std::any_of(spellings.begin(), spellings.end(),
                              [&](const char* spelling) { return strcasecmp(value->c_str(), spelling) == 0; });
}

std::string user_home() {
  if (auto home = environment("HOME")) return *home;
  const passwd* user = getpwuid(getuid());
  if (user == nullptr) fail("there is no home folder for the Hugging Face cache. Set HF_HOME.");
  return user->pw_dir;
}

// Container images and job files set these paths without a shell, so the client expands ~, $NAME and ${NAME}.
fs::path expand(std::string text) {
  if (text == "~" || text.starts_with("~/")) text.replace(0, 1, user_home());
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const bool braced = text[at + 1] == '{';
    const size_t begin = at + (braced ? 2 : 1);
    size_t end = begin;
    while (std::isalnum(static_cast<unsigned char>(text[end])) != 0 || text[end] == '_') ++end;
    const auto value = environment(text.substr(begin, end - begin).c_str());
    if (value && (!braced || text[end] == '}')) {
      text.replace(at, end + (braced ? 1 : 0) - at, *value);
      at += value->size();
    } else {
      ++at;
    }
  }
  return fs::absolute(text);
}

fs::path hf_home() {
  if (const auto home = environment("HF_HOME")) return expand(*home);
  return expand(environment("XDG_CACHE_HOME").value_or("~/.cache")) / "huggingface";
}

std::string checked_token(std::string_view text, const std::string& source) {
  const std::string_view token = trim(text);
  if (std::any_of(token.begin(), token.end(), [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    fail("the token in {} has a space, a line break or another character that no token has", source);
  }
  return std::string(token);
}

std::string token() {
  if (is_true(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto value = environment(name)) return checked_token(*value, name);
  }
  const auto chosen = environment("HF_TOKEN_PATH");
  const fs::path path = chosen ? expand(*chosen) : hf_home() / "token";
  return fs::exists(path) ? checked_token(read_text(path, kTokenFileLimit), path.string()) : "";
}

int timeout(const char* name) {
  const auto text = environment(name);
  if (!text) return kDefaultTimeout;
  char* end = nullptr;
  const double seconds = std::strtod(text->c_str(), &end);
  if (!trim(end).empty() || !(seconds >= 0)) fail("{} is '{}', but must be a number of seconds", name, *text);
  return seconds == 0 ? kDefaultTimeout : static_cast<int>(std::clamp(seconds, 1.0, kLongestTimeout));
}

std::string endpoint() {
  std::string url = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (url.ends_with('/')) url.pop_back();
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://");
  }
  return url;
}

}  // namespace

fs::path cache_folder() {
  const auto chosen = first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  return chosen ? expand(*chosen) : hf_home() / "hub";
}

bool is_offline() { return is_true(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})); }

NetworkSettings network_settings() {
  return {.endpoint = endpoint(),
          .token = token(),
          .ca_file = first_set({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}).value_or(""),
          .ca_folder = environment("SSL_CERT_DIR").value_or(""),
          .lookup_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace mbridge::hub

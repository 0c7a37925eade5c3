#include "core/io/hub/names.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/text.hpp"
#include "core/io/hub/hub.hpp"

namespace mbridge::hub {
namespace {

constexpr size_t kLongestRepositoryName = 96;

bool is_word(char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_name_character(char c) { return is_word(c) || c == '-' || c == '.'; }
bool is_control(unsigned char c) { return c < 0x20 || c == 0x7f; }
bool is_hex(std::string_view text) { return text.find_first_not_of("0123456789abcdef") == std::string_view::npos; }

bool is_id_part(const std::string& part) {
  return !part.empty() && is_word(part.front()) && is_word(part.back()) &&
         std::all_of(part.begin(), part.end(), is_name_character);
}

std::string escape(std::string_view text, bool keep_slashes) {
  std::string result;
  for (const char c : text) {
    if (is_name_character(c) || (keep_slashes && c == '/')) {
      result += c;
    } else {
      result += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return result;
}

}  // namespace

bool is_model_id(std::string_view text) {
  const auto parts = split(text, '/');
  return parts.size() <= 2 && std::all_of(parts.begin(), parts.end(), is_id_part) &&
         parts.back().size() <= kLongestRepositoryName && text.find("--") == std::string_view::npos &&
         text.find("..") == std::string_view::npos && !text.ends_with(".git");
}

bool is_sha1(std::string_view text) { return text.size() == 40 && is_hex(text); }

bool is_sha256(std::string_view text) { return text.size() == 64 && is_hex(text); }

bool is_inner_path(std::string_view text) {
  const auto parts = split(text, '/');
  const auto is_no_name = [](const std::string& part) { return part.empty() || part == "." || part == ".."; };
  return std::none_of(text.begin(), text.end(), is_control) && std::none_of(parts.begin(), parts.end(), is_no_name);
}

std::string url_segment(std::string_view text) { return escape(text, /*keep_slashes=*/false); }

std::string url_path(std::string_view text) { return escape(text, /*keep_slashes=*/true); }

}  // namespace mbridge::hub

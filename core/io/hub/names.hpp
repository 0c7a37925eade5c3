#pragma once

#include <string>
#include <string_view>

// Names from the user and from the server pass these before they become part of a path or a URL.
namespace mbridge::hub {

bool is_sha1(std::string_view text);  // also the form of a commit
bool is_sha256(std::string_view text);

// Joined to a folder, it names something inside that folder.
bool is_inner_path(std::string_view text);

std::string url_segment(std::string_view text);
std::string url_path(std::string_view text);  // keeps the slashes

}  // namespace mbridge::hub

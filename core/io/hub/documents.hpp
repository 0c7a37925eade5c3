#pragma once

#include <set>
#include <string>
#include <string_view>

#include "core/io/hub/listing.hpp"

// The JSON that the hub sends and the cache stores. `source` names the document in errors.
namespace mbridge::hub {

constexpr uint64_t kDocumentLimit = 256'000'000;  // bytes of a cached listing or an index of shards

std::string parse_commit(std::string_view model_info, const std::string& source);
void parse_tree_page(std::string_view page, const std::string& source, Listing& listing);

Listing parse_cached_listing(std::string_view text, const std::string& source);
std::string format_cached_listing(const Listing& listing);

std::set<std::string> parse_shard_names(std::string_view index, const std::string& source);

}  // namespace mbridge::hub

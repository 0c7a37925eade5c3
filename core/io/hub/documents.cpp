#include "core/io/hub/documents.hpp"

#include <nlohmann/json.hpp>

#include "core/io/hub/errors.hpp"
#include "core/io/hub/names.hpp"

namespace mbridge::hub {
namespace {

using nlohmann::json;

constexpr int kCachedListingVersion = 1;
constexpr uint64_t kFileSizeLimit = uint64_t{1} << 42;  // so that sums of sizes cannot overflow

template <class Reader>
auto read_json(std::string_view text, const std::string& source, const Reader& reader) {
  try {
    return reader(json::parse(text));
  } catch (const json::exception& error) {
    fail("{} is not the expected JSON: {:.200}", source, error.what());
  }
}

std::string optional_text(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? "" : found->get<std::string>();
}

uint64_t size_in(const json& entry) {
  const json& size = entry.at("size");
  return size.is_number_unsigned() ? size.get<uint64_t>() : UINT64_MAX;
}

void add(const RepoFile& file, const std::string& source, Listing& listing) {
  if (!is_inner_path(file.path)) fail("{} has the unsafe file name '{}'", source, file.path);
  if (!is_sha1(file.git_sha1) || !(file.lfs_sha256.empty() || is_sha256(file.lfs_sha256))) {
    fail("{} has a malformed hash for {}", source, file.path);
  }
  if (file.size > kFileSizeLimit) fail("{} has an impossible size for {}", source, file.path);
  listing[file.path] = file;
}

}  // namespace

std::string parse_commit(std::string_view model_info, const std::string& source) {
  auto commit = read_json(model_info, source, [](const json& info) { return info.at("sha").get<std::string>(); });
  if (!is_sha1(commit)) fail("{} has the malformed commit '{:.80}'", source, commit);
  return commit;
}

void parse_tree_page(std::string_view page, const std::string& source, Listing& listing) {
  read_json(page, source, [&](const json& entries) {
    for (const json& entry : entries.get_ref<const json::array_t&>()) {
      if (optional_text(entry, "type") != "file") continue;
      const auto lfs = entry.find("lfs");
      const RepoFile file{.path = entry.at("path").get<std::string>(),
                          .size = size_in(entry),
                          .git_sha1 = entry.at("oid").get<std::string>(),
                          .lfs_sha256 = lfs == entry.end() ? "" : optional_text(*lfs, "oid"),
                          .xet_hash = optional_text(entry, "xetHash")};
      // The hub lists a gated model to anyone, but with stars for its hashes.
      if (file.lfs_sha256.starts_with('*') || file.xet_hash.starts_with('*')) {
        throw Unavailable(fmt::format(
            "{} hides its hashes, so the model is gated. Ask for access on its page, and set HF_TOKEN.", source));
      }
      add(file, source, listing);
    }
  });
}

Listing parse_cached_listing(std::string_view text, const std::string& source) {
  return read_json(text, source, [&](const json& document) {
    if (document.at("format_version") != kCachedListingVersion) fail("{} has an unknown format", source);
    Listing listing;
    for (const auto& [path, entry] : document.at("files").get_ref<const json::object_t&>()) {
      add({.path = path,
           .size = size_in(entry),
           .git_sha1 = entry.at("blob_id").get<std::string>(),
           .lfs_sha256 = optional_text(entry, "lfs_sha256"),
           .xet_hash = optional_text(entry, "xet_hash")},
          source, listing);
    }
    return listing;
  });
}

std::string format_cached_listing(const Listing& listing) {
  json files = json::object();
  for (const auto& [path, file] : listing) {
    json& entry = files[path] = {{"size", file.size}, {"blob_id", file.git_sha1}};
    if (!file.lfs_sha256.empty()) entry.update({{"lfs_sha256", file.lfs_sha256}, {"lfs_size", file.size}});
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
  }
  return json{{"format_version", kCachedListingVersion}, {"files", std::move(files)}}.dump(1);
}

std::set<std::string> parse_shard_names(std::string_view index, const std::string& source) {
  return read_json(index, source, [&](const json& document) {
    std::set<std::string> names;
    for (const auto& [tensor, shard] : document.at("weight_map").get_ref<const json::object_t&>()) {
      names.insert(shard.get<std::string>());
    }
    if (names.empty()) fail("{} names no shards", source);
    for (const std::string& name : names) {
      if (!is_inner_path(name)) fail("{} has the unsafe file name '{}'", source, name);
    }
    return names;
  });
}

}  // namespace mbridge::hub

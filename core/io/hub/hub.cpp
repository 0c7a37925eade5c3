#include "core/io/hub/hub.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/download.hpp"
#include "core/io/hub/errors.hpp"
#include "core/io/hub/inventory.hpp"
#include "core/io/hub/names.hpp"
#include "core/io/hub/selection.hpp"
#include "core/io/hub/stand_ins.hpp"

namespace mbridge::hub {
namespace {

namespace fs = std::filesystem;

Request checked(Request request) {
  if (request.revision.empty()) request.revision = "main";
  if (!is_model_id(request.id)) throw UsageError(fmt::format("'{}' is not a hub id like owner/name", request.id));
  if (!is_inner_path(request.revision)) {
    throw UsageError(fmt::format("'{}' is not the name of a branch, tag or commit", request.revision));
  }
  return request;
}

class Resolution {
 public:
  // With `scratch`, stand-ins are written there in place of a download of the weights.
  Resolution(const Request& request, std::optional<fs::path> scratch)
      : request_(checked(request)),
        scratch_(std::move(scratch)),
        cache_(cache_folder(), request_.id),
        pinned_(is_sha1(request_.revision)),
        known_commit_(pinned_ ? request_.revision : cache_.read_ref(request_.revision)) {}

  Snapshot run() {
    if (is_offline()) return from_cache(log::Level::info, "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set.");
    if (pinned_ && is_whole(request_.revision)) return announced(request_.revision);

    const Client client(request_.id, /*has_fallback=*/known_commit_ && is_usable(*known_commit_, request_.weights));
    std::string commit;
    Listing listing;
    try {
      commit = pinned_ ? request_.revision : client.find_commit(request_.revision);
      listing = listing_of(client, commit);
    } catch (const Unavailable& error) {
      if (!known_commit_) throw;
      return from_cache(log::Level::warning, error.what());
    }
    Snapshot snapshot = complete(client, commit, listing);
    update_ref(commit);
    return snapshot;
  }

 private:
  bool is_whole(const std::string& commit) const { return take_inventory(cache_, commit, request_.weights).whole(); }

  bool is_usable(const std::string& commit, bool weights) const {
    try {
      return take_inventory(cache_, commit, weights).usable();
    } catch (const Error&) {
      return false;  // damage in an older snapshot must not stand in the way of a newer one
    }
  }

  Snapshot announced(const std::string& commit) const {
    log::info("Using {} at commit {}", request_.id, commit);
    return {cache_.snapshot(commit), commit};
  }

  Snapshot from_cache(log::Level level, const std::string& reason) const {
    if (!known_commit_ || !fs::exists(cache_.snapshot(*known_commit_))) {
      fail("{} The cache in {} does not have {} at {}.", reason, cache_.root().string(), request_.id,
           request_.revision);
    }
    const Inventory inventory = take_inventory(cache_, *known_commit_, request_.weights);
    if (!inventory.usable()) {
      fail("{} The cached copy of {} in {} is incomplete: it lacks {}.", reason, request_.id,
           cache_.snapshot(*known_commit_).string(), list_some(inventory.missing));
    }
    log::write(level, fmt::format("{} Taking {} from the cache.", reason, request_.id));
    if (!inventory.listed) {
      log::warning("the cache has no list of the files of {}, so side files such as its tokenizer may be missing",
                   request_.id);
    } else if (!inventory.whole()) {
      log::warning("the cached copy of {} lacks {}", request_.id, list_some(inventory.missing_extras));
    }
    return announced(*known_commit_);
  }

  Listing listing_of(const Client& client, const std::string& commit) const {
    if (auto recorded = cache_.read_listing(commit)) return std::move(*recorded);
    Listing listing = client.list_files(commit);
    cache_.write_listing(commit, listing);
    return listing;
  }

  void check_is_model(const Listing& listing) const {
    if (!has_config(listing)) fail("{} has no config.json, so it is not a transformers model", request_.id);
    if (request_.weights && weights_entry(listing) == nullptr) {
      fail("{} has no weights: neither model.safetensors, nor pytorch_model.bin, nor an index of either", request_.id);
    }
  }

  Snapshot complete(const Client& client, const std::string& commit, const Listing& listing) const {
    check_is_model(listing);
    Snapshot snapshot = announced(commit);
    RepoFiles files = side_files(listing);
    if (request_.weights) {
      const RepoFile& entry = *weights_entry(listing);
      if (is_index(entry)) {
        download(client, cache_, commit, {entry}, nullptr);
        files.push_back(entry);
      }
      RepoFiles weights;
      bool cached = true;
      for (const std::string& name : weight_names(entry, snapshot.folder)) {
        if (!listing.contains(name)) fail("{} of {} names {}, which is not there", entry.path, request_.id, name);
        weights.push_back(listing.at(name));
        cached = cached && (cache_.has_file(commit, weights.back()) || cache_.has_blob(weights.back()));
      }
      if (scratch_ && !cached) return with_stand_ins(client, commit, files, weights);
      files.insert(files.end(), weights.begin(), weights.end());
    }
    download(client, cache_, commit, files, request_.progress);
    return snapshot;
  }

  Snapshot with_stand_ins(const Client& client, const std::string& commit, const RepoFiles& small_files,
                          const RepoFiles& weights) const {
    if (!weights.front().path.ends_with(".safetensors")) {
      fail("{} has no safetensors, and {} cannot be described without downloading it", request_.id,
           weights.front().path);
    }
    download(client, cache_, commit, small_files, request_.progress);
    for (const RepoFile& file : small_files) {
      fs::create_directories((*scratch_ / file.path).parent_path());
      fs::copy_file(cache_.snapshot(commit) / file.path, *scratch_ / file.path);
    }
    write_stand_ins(client, commit, weights, *scratch_);
    return {*scratch_, commit};
  }

  // Offline jobs find the weights through the ref, so it does not move from a commit with weights to one without.
  void update_ref(const std::string& commit) const {
    if (commit == known_commit_) return;
    if (known_commit_ && is_usable(*known_commit_, /*weights=*/true) && !is_usable(commit, /*weights=*/true)) return;
    cache_.write_ref(request_.revision, commit);
  }

  Request request_;
  std::optional<fs::path> scratch_;
  Cache cache_;
  bool pinned_;                              // the revision is a commit, whose files never change
  std::optional<std::string> known_commit_;  // what the revision means as far as the cache knows
};

}  // namespace

Snapshot resolve(const Request& request) { return Resolution(request, std::nullopt).run(); }

Snapshot resolve_headers(const Request& request, const fs::path& scratch) { return Resolution(request, scratch).run(); }

}  // namespace mbridge::hub

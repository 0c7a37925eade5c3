#pragma once

#include <filesystem>
#include <string>

#include "core/io/hub/listing.hpp"

// Which of a repository's files a conversion needs.
namespace mbridge::hub {

RepoFiles side_files(const Listing& listing);

// A model's, or a PEFT adapter's.
bool has_config(const Listing& listing);

// A side file whose absence changes the model or how text reaches it, unlike a licence.
bool is_essential(const RepoFile& file);

// The file that transformers would load: the weights themselves, or the index of their shards. Null if there is none.
const RepoFile* weights_entry(const Listing& listing);

bool is_index(const RepoFile& file);

// The files that hold the tensors. If `entry` is an index, it must be in `folder`.
std::vector<std::string> weight_names(const RepoFile& entry, const std::filesystem::path& folder);

}  // namespace mbridge::hub

#pragma once

#include <filesystem>

#include "core/io/hub/client.hpp"

namespace mbridge::hub {

// Writes for each safetensors file one of the same name, header and size, whose tensors are a hole.
void write_stand_ins(const Client& client, const std::string& commit, const RepoFiles& files,
                     const std::filesystem::path& folder);

}  // namespace mbridge::hub

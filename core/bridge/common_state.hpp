#pragma once

#include "core/base/json.hpp"
#include "core/io/file.hpp"

// The dictionary that every rank of a Megatron run saves alike.
namespace mbridge {

constexpr const char* kCommonFile = "common.pt";

// The `args` in a `torch.save` archive, as plain values. Empty if it has none.
Json read_saved_arguments(const Bytes& archive);

// The least that Megatron-LM, Megatron-Bridge and ms-swift all accept, and the scalars among `arguments`.
std::string common_state_archive(int64_t iteration, const Json& arguments);

}  // namespace mbridge

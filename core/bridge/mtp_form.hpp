#pragma once

namespace mbridge {

// A plugin asks for this form where a config does not count its prediction layers. Without Hugging Face files or a
// record of them, the Megatron checkpoint answers.
constexpr const char* kMtpForm = "mtp";

}  // namespace mbridge

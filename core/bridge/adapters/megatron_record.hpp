#pragma once

#include "core/bridge/adapters/adapter.hpp"

// What a Megatron adapter's checkpoint says of it besides its tensors.
namespace mbridge {

// Its layout and type, and where they are recorded: rank, alpha, rslora, dropout, base and tp.
Json read_adapter_record(const Checkpoint& checkpoint);

// Provenance keeps the layout of the PEFT file that was imported.
std::optional<PeftLayout> recorded_peft_layout(const Json& provenance);
void record_peft_layout(const PeftLayout& layout, Json& provenance);

}  // namespace mbridge

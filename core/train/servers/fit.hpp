#pragma once

#include "core/train/live/weight_stream.hpp"
#include "core/train/servers/server.hpp"

namespace mbridge::servers {

// A server keeps its config, and may load weights of another model without a word. This fails if what can be learned
// of it shows that the stream's are such.
void require_fit(const live::WeightStream& stream, const Server& server, const ServedModel& served);

// Fails for an adapter that servers would refuse, or apply only in part.
void require_servable_adapter(const live::WeightStream& stream);

bool has_fused_experts(const live::WeightStream& adapter);

}  // namespace mbridge::servers

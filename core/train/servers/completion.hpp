#pragma once

#include <cstdint>
#include <vector>

namespace mbridge::servers {

using TokenIds = std::vector<int32_t>;

// All of it is sent with each request, so that no default of the server's or the model's changes the distribution.
struct Sampling {
  double temperature = 1;  // 0 is greedy
  double top_p = 1;
  int64_t top_k = 0;  // 0 for all
  int64_t most_tokens = 256;
  TokenIds stop_ids;  // SGLang adds the model's own to them
  uint64_t seed = 0;  // each completion's own follows from this and its place in the result
};

struct Completion {
  TokenIds tokens;     // without the prompt, and with the stop id if there was one
  bool ended = false;  // by a stop id, rather than by most_tokens
};

}  // namespace mbridge::servers

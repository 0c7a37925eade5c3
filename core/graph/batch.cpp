#include "core/graph/batch.hpp"

#include <algorithm>

namespace mbridge::graph {

Batch Batch::largest(const Bounds& bounds) {
  const auto tokens = static_cast<int32_t>(bounds.tokens);
  return {std::vector<int32_t>(tokens), std::vector<int32_t>(tokens), {tokens}, {tokens}, {0}};
}

std::vector<int32_t> Batch::shifted(const std::vector<int32_t>& values, int64_t ahead, int32_t otherwise) const {
  std::vector<int32_t> result(values.size(), otherwise);
  int64_t first = 0;
  for (const int32_t length : lengths) {
    if (length > ahead) std::copy_n(values.begin() + first + ahead, length - ahead, result.begin() + first);
    first += length;
  }
  return result;
}

int64_t Batch::labelled(int64_t depth) const {
  const std::vector<int32_t> targets = shifted(labels, depth, -1);
  return std::count_if(targets.begin(), targets.end(), [](int32_t label) { return label >= 0; });
}

}  // namespace mbridge::graph

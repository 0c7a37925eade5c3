#pragma once

#include "core/backends/cuda/context.hpp"

// The libraries want offsets in forms of their own. These are made on the device, in the workspace, so that the host
// never needs to know where experts and documents begin.
namespace mbridge::cuda {

// One entry for each expert.
struct ExpertTables {
  struct Shape {
    int m, n, k;
  };
  Shape* shapes;
  void **a, **b, **out;
  int64_t *a_strides, *b_strides, *out_strides;
};

ExpertTables make_expert_tables(Context& context, const Product& product);

struct DocumentTables {
  static constexpr int most_tensors = 9;
  int32_t *query_counts, *key_counts;
  int64_t* starts[most_tensors];  // in elements: where each document starts in each tensor, and where the last ends
};

struct AttentionTensor : Tensor {
  bool by_key = false;  // its rows are keys, not queries
};

DocumentTables make_document_tables(Context& context, const ops::Attention& op,
                                    std::span<const AttentionTensor> tensors);

}  // namespace mbridge::cuda

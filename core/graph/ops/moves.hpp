#pragma once

#include "core/graph/op_kinds.hpp"

// Steps that ops are made of. They change where elements lie, and have gradients of their own.
namespace mbridge::graph {

// In a dtype and without gaps. It is `x` itself if that is so already.
Value dense(Pass& pass, const Value& x, DType dtype);

// In the run's dtype, with each row as one head.
Value as_matrix(Pass& pass, const Value& x);

// The indices 0, 1 and so on.
Array upload_counting(Pass& pass, int64_t count);

// rows[slots[t, j]] = x[t], and y[t] = the sum over j of rows[slots[t, j]].
Value scatter_rows(Pass& pass, const Value& x, const Array& slots, int64_t rows);
Value sum_rows(Pass& pass, const Value& rows, const Array& slots);

// Over the tensor-parallel ranks: from some tokens to all, and from a partial sum for all tokens to the sum for some.
Value gather_tokens(Pass& pass, const Value& x);
Value sum_and_share_tokens(Pass& pass, const Value& partial, const Node* with_bias = nullptr);

// The rows of all members, one after the other, or their columns side by side.
Value gather_rows(Pass& pass, const Value& x, const Group& group);
Value gather_columns(Pass& pass, const Value& x, const Group& group);

// Over the context-parallel ranks: from some tokens of all heads to all tokens of some heads, and back. With fewer
// heads than ranks, several get the same one.
Value trade_tokens_for_heads(Pass& pass, const Value& x);
Value trade_heads_for_tokens(Pass& pass, const Value& x);

// Fails, in words, unless the sizes are equal.
void require_size(const char* what, int64_t found, int64_t expected);
void require_alike(const char* what, const Value& a, const Value& b);
void require_whole_heads(const Pass& pass, const Value& x);

}  // namespace mbridge::graph

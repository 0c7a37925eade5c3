#pragma once

#include "core/train/inference.hpp"

// The safetensors files of `logits` and `verify`.
namespace mbridge::train {

// `input_ids` [batch, seq], and optional `labels` as in transformers: not shifted, and negative for no loss. Without
// them every token but each row's first is a label.
graph::Batch read_token_file(const Path& path);

bool holds_only_logits(const Path& path);

// Writes fp32 `logits` [batch, seq, vocabulary] as they are computed. The file appears once it is whole.
void write_logits(const Model& model, DType dtype, Backend& backend, const graph::Batch& batch, const Path& path);

}  // namespace mbridge::train

#pragma once

#include "core/train/inference.hpp"

// The safetensors files of `logits` and `verify`.
namespace mbridge::train {

// `input_ids` [batch, seq], and optional `labels` as in transformers: not shifted, and negative for no loss. Without
// them every token but each row's first is a label.
graph::Batch read_token_file(const Path& path);

bool holds_only_logits(const Path& path);

// A classifier knows padding only by its pad_token_id, so it would score any other.
void require_known_padding(const Model& model, const Path& path);

// [batch, seq, vocabulary], or a classifier's [batch, labels].
Json shape_of_logits(const Model& model, const graph::Batch& batch);

// Writes fp32 `logits` as they are computed. The file appears once it is whole.
void write_logits(const Model& model, DType dtype, Backend& backend, const graph::Batch& batch, const Path& path);

}  // namespace mbridge::train

#pragma once

#include "core/train/data/token_file.hpp"

// The rows of a classifier: a text with a label, or a chosen text and a rejected one.
namespace mbridge::train {

// What the first row of the data holds. `fallback` is for rows that have one label each.
Scoring::Kind kind_of_rows(const Recipe::Dataset& dataset, Scoring::Kind fallback);

// The row's texts one after the other, with loss only on the last token of each. Nothing if they need a tokenizer.
std::optional<TokenRow> read_scored_ids(std::string_view json);

// Fills scoring.targets() numbers, or fails with what is wrong with the row.
void read_targets(std::string_view json, const Scoring& scoring, std::span<float> targets);

}  // namespace mbridge::train

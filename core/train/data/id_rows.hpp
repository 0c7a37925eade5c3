#pragma once

#include <optional>

#include "core/train/data/token_file.hpp"

namespace mbridge::train {

// The tokens of a row that has `input_ids`, or nothing for a row that needs a tokenizer. Fails if it is neither.
std::optional<TokenRow> read_id_row(std::string_view json);

}  // namespace mbridge::train

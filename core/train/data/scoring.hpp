#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace mbridge::train {

// What a classifier learns from each row.
struct Scoring {
  enum class Kind { single_label, multi_label, regression, pairs };

  Kind kind;
  int64_t labels;
  std::optional<int32_t> padding;        // a text is scored at its last token that is not this one
  std::map<std::string, int64_t> names;  // of labels

  int64_t texts() const { return kind == Kind::pairs ? 2 : 1; }

  // The numbers that a row is to match: its label's index, a value for each label, or a pair's margin.
  int64_t targets() const { return kind == Kind::single_label ? 1 : labels; }
};

}  // namespace mbridge::train

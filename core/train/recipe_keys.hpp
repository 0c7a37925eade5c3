#pragma once

#include <limits>
#include <variant>

#include "core/train/recipe.hpp"

namespace mbridge::train {

struct Range {
  double least = 0;
  double most = std::numeric_limits<double>::infinity();
  bool without_least = false;
  bool without_most = false;

  bool holds(double value) const {
    return (without_least ? value > least : value >= least) && (without_most ? value < most : value <= most);
  }
};

using Blend = std::vector<Recipe::Dataset::Part>;

struct Key {
  std::string name;
  std::variant<bool*, std::optional<bool>*, int64_t*, std::optional<int64_t>*, double*, std::optional<double>*,
               std::string*, std::vector<std::string>*, Blend*>
      field;
  std::string help;
  Range range;                       // of a number
  std::vector<std::string> choices;  // of a string; one without choices is a path
};

// Every key, bound to its field in `recipe`.
std::vector<Key> keys_of(Recipe& recipe);

// False in the section of another algorithm, and in that of a sync without a server.
bool takes_part(const Recipe& recipe, std::string_view key);

// What the key takes, in words: "a whole number, at least 1".
std::string expectation(const Key& key);

}  // namespace mbridge::train

#pragma once

#include <yaml-cpp/yaml.h>

#include "core/train/recipe_keys.hpp"

namespace mbridge::train {

// Sets the key's field, or returns false if the key does not take this value. The key's type decides how a scalar is
// read, not YAML's rules, so `1e-4` is a number and a folder named `007` or `no` keeps its name.
bool assign(const Key& key, const YAML::Node& value);

}  // namespace mbridge::train

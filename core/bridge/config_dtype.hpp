#pragma once

#include "core/base/json.hpp"

namespace mbridge {

// Where a config.json names its weights' dtype. That of a model with a tower may do so only in its sections.
inline std::vector<Json::json_pointer> dtype_places(const Json& config) {
  std::vector<Json::json_pointer> places;
  for (const char* section : {"", "/text_config", "/vision_config"}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (const auto place = Json::json_pointer(section) / key; config.contains(place)) places.push_back(place);
    }
  }
  return places;
}

}  // namespace mbridge

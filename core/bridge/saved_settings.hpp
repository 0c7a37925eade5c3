#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/json.hpp"

namespace mbridge {

// What a Megatron run recorded of its model, in run_config.yaml or in its saved arguments.
struct SavedSettings {
  std::string origin;  // for messages
  Json values = Json::object();

  // False where the trainer took the architecture from a Hugging Face config, and saved little or none of it.
  bool complete() const {
    return !member(values, "hidden_size").is_null() && !member(values, "num_attention_heads").is_null();
  }

  // A setting that the record does not settle. A reference does, if it has a value that the run can have used.
  struct Open {
    std::string reason;
    std::optional<Json::array_t> possible = Json::array_t();  // nothing where any value is
  };
  std::map<std::string, Open> open;

  std::optional<int64_t> real_vocabulary;  // rows before padding, where that is known
  std::string provider;                    // a Megatron-Bridge class that may add behaviour of its own
  std::string base_model;                  // the Hugging Face model that ms-swift started from

  int64_t parallel_size(const std::string& key) const;
  bool pads_to(int64_t vocabulary, int64_t rows) const;  // in any of the ways that trainers pad

  // Takes the user's `--set KEY=VALUE` statements of what the run really used.
  void apply(const std::vector<std::string>& statements);
};

}  // namespace mbridge

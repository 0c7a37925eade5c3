#pragma once

#include <functional>

#include "core/base/json.hpp"
#include "core/io/file.hpp"

// What can be shown of a plugin without another implementation of its model.
namespace mbridge::authoring {

enum class Status { passed, failed, skipped };
NLOHMANN_JSON_SERIALIZE_ENUM(Status,
                             {{Status::passed, "passed"}, {Status::failed, "failed"}, {Status::skipped, "skipped"}})

struct Finding {
  Status status = Status::failed;
  std::string detail;
  std::string name;
  std::vector<Finding> parts;
};

struct CheckRequest {
  Path library;
  Path hf_model;  // a config.json, with or without weights
  bool drop_mtp = false;
};

// Checks the ABI, coverage, the round trip, gradients and parallel layouts. `report` gets each as it is done.
// The plugin is loaded only in child processes, so call this while the process has one thread.
void check_plugin(const CheckRequest& request, const std::function<void(const Finding&)>& report);

// What a plugin that passes may still get wrong, and the commands that would show it.
std::string beyond_the_checks(const CheckRequest& request);

}  // namespace mbridge::authoring

#pragma once

#include "core/base/error.hpp"
#include "core/base/json.hpp"
#include "core/base/team.hpp"

namespace mbridge::train {

// A failure outside the model that all ranks meet together, between steps. The run can still be saved.
struct Setback : Error {
  using Error::Error;
};

// Rank 0 does the work, and all get its result or its failure.
inline Json from_leader(Team& team, const std::function<Json()>& work) {
  Json outcome;
  try {
    if (team.leads()) outcome["result"] = work();
  } catch (const Error& error) {
    outcome = {{"error", error.what()}};
  }
  outcome = Json::parse(team.broadcast(outcome.dump(-1, ' ', false, Json::error_handler_t::replace)));
  if (outcome.contains("error")) throw Setback(outcome["error"].get<std::string>());
  return outcome["result"];
}

}  // namespace mbridge::train

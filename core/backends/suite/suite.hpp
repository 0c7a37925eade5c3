#pragma once

#include <filesystem>
#include <vector>

#include "core/graph/device/backend.hpp"
#include "core/registry/op_definition.hpp"

// The one suite that checks every back end against the references.
namespace mbridge::suite {

std::vector<std::string> standard_cases();
std::vector<std::string> plugin_cases(const OpDefinitions& ops);

// `text` is a case without its dtype.
void add_in_both_dtypes(std::vector<std::string>& cases, const std::string& text);

class Trial;

struct Options {
  bool compare = true;  // with the reference, which takes too long at a real model's sizes
  bool time = false;
  std::filesystem::path dump;  // a folder for the inputs and results, as raw fp32
  Trial* expected = nullptr;   // the reference's results, if they are at hand
  OpDefinitions plugin_ops;
};

struct Outcome {
  std::string failure;  // empty if there was none
  double error = 0;     // of the worst result, relative to the reference
  OpPlan plan;
  double forward_seconds = 0, backward_seconds = 0;
};

// Throws only for a case that is wrongly written.
Outcome run_case(Backend& backend, const std::string& text, const Options& options = {});

}  // namespace mbridge::suite

#pragma once

#include <chrono>

#include "apps/mbridge/flags.hpp"

// Running a job that writes a checkpoint, and reporting it.
namespace mbridge::app {

// Runs `body` on every rank that a launcher started. If one fails, all end.
int run_as_team(const std::function<int(Team&)>& body);

struct JobReport {
  const Checkpoint& source;
  const Architecture* architecture;
  std::chrono::steady_clock::time_point start;
  bool as_json;
  bool one_line = false;                        // for a stream of reports
  std::vector<std::string> training_arguments;  // printed in place of the summary
};

void write_and_report(const Output& output, const OutputOptions& options, Team& team, const JobReport& report);

// Prints a result, and fails if it could not be delivered.
void print_result(const std::string& text);

}  // namespace mbridge::app

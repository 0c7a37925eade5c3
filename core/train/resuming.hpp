#pragma once

#include "core/train/job.hpp"

// What a checkpoint keeps of a run, and going on from it.
namespace mbridge::train {

// These prefixes before a parameter's name, and this key of the provenance.
constexpr const char* kMasterPrefix = "optimizer.state.fp32_param.";
constexpr const char* kMeanPrefix = "optimizer.state.exp_avg.";
constexpr const char* kVariancePrefix = "optimizer.state.exp_avg_sq.";
constexpr const char* kTrainingKey = "training";

Json record_of(const Job& job, const Position& position);

// Nothing if the recipe starts a run.
std::optional<Checkpoint> checkpoint_to_resume(const Recipe& recipe);

// Gives the job the checkpoint's position, adapters and optimizer state.
void resume(Job& job, const Checkpoint& checkpoint);

}  // namespace mbridge::train

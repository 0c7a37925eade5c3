#pragma once

#include "core/bridge/adapters/adapter.hpp"
#include "core/graph/batch.hpp"
#include "core/graph/graph.hpp"
#include "core/parallel/layout.hpp"
#include "core/train/data/scoring.hpp"
#include "core/train/new_tokens.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::train {

// How far a run has come. With the seed, the iteration is all of its random state.
struct Position {
  int64_t iteration = 0;
  int64_t optimizer_steps = 0;  // fewer, if some were not finite
  int64_t consumed_samples = 0;
  std::string data_identity;
};

// What a recipe comes to once its model is open. It is the same on all ranks, and holds no weights.
struct Job {
  Recipe recipe;
  Model model;
  graph::Graph graph;
  DType dtype;

  // By the parameters' names: what they start as, and of a resumed run their moments.
  std::shared_ptr<const Source> values, means, variances;
  std::shared_ptr<const Source> saved_state;  // all that a resumed run's checkpoint holds
  Position position;

  std::string weights_sample;  // differs if the stored weights do
  Path tokenizer_folder;       // unless the recipe names another

  NewTokens new_tokens;
  std::optional<Scoring> scoring;  // of a classifier

  bool trains_adapter = false;
  double adapter_dropout = 0;
  std::optional<PeftLayout> peft_layout;

  std::optional<Model> frozen;  // GRPO's reference, or GKD's teacher
  bool frozen_is_base = false;  // it is the model without the adapter that is trained
  Json frozen_record;           // which weights it has, for checkpoints

  double balance_coefficient() const;
  bool balances_each_sample() const;
  parallel::Layout layout(int ranks) const;
};

struct JobOptions {
  std::string revision;
  bool dry_run = false;  // a config is then enough
  bool show_progress = false;
  AdapterOptions adapter;
};
Job open_job(Recipe recipe, const Registry& registry, const JobOptions& options);

}  // namespace mbridge::train

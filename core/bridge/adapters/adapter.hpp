#pragma once

#include <span>

#include "core/bridge/adapters/factor.hpp"
#include "core/bridge/model.hpp"

namespace mbridge {

// Consecutive rows of a weight, or of one expert's, gain scale * (left x right). PEFT calls the factors B and A.
struct Update {
  int32_t expert = 0;
  int32_t row = 0;
  int32_t rows = 0;
  int32_t rank = 0;
  double scale = 1;
  Factor left;
  Factor right;
  Factor magnitude;  // DoRA's, by row; for the embedding, by column

  int64_t end() const { return int64_t{row} + rows; }
};

// The sizes of a parameter that is a matrix, or a matrix for each expert.
struct Matrix {
  int64_t experts;
  int64_t rows;
  int64_t columns;
  bool has_experts;
  bool is_embedding;
};
std::optional<Matrix> matrix_of(const Description& description, size_t parameter);

// How a PEFT file names and lays out its tensors. An import records it, so that an export can do the same.
struct PeftLayout {
  Forms forms;
  bool swaps_expert_factors = false;  // as PEFT up to 0.18 does with fused experts
};

// The tokenizer files that were saved with an adapter.
std::vector<SideFile> tokenizer_files_of(const Checkpoint& checkpoint);

// An adapter of any format, as changes to Megatron's parameters of its base. It holds no weights.
struct Adapter {
  Checkpoint checkpoint;
  Json record;  // its settings in brief, for provenance and reports
  std::string identity;

  // The base with a head of its own, as an adapter may change either end of a tied model.
  // Its `parameters` are null if only its config is known.
  Model base;
  bool base_is_tied = false;

  std::vector<std::vector<Update>> updates;  // by parameter, in the order of experts and rows
  std::shared_ptr<FactorReader> factors;
  bool is_dora = false;
  double dropout = 0;

  // Weights that were trained in full. A read fills only the elements that the adapter holds.
  std::shared_ptr<const Source> replacements;
  std::vector<bool> replaced;  // by parameter

  std::optional<PeftLayout> peft_layout;

  Matrix matrix(size_t parameter) const { return *matrix_of(base.description, parameter); }
  size_t parameter_named(std::string_view name) const;
  std::span<const Update> updates_within(size_t parameter, int64_t expert, int64_t row, int64_t rows) const;

  std::vector<SideFile> tokenizer_files() const { return tokenizer_files_of(checkpoint); }
};

struct AdapterOptions {
  ModelOptions model;
  std::optional<double> alpha;  // for a Megatron adapter that does not record it
  bool other_base = false;      // the user knows that it was trained on other weights
  bool reads_base = true;       // false in a dry run
  int threads = 1;
};

bool is_adapter(const Checkpoint& checkpoint);

// One that changes nothing so far. Its updates will name tensors of the checkpoint.
std::shared_ptr<Adapter> empty_adapter(Checkpoint checkpoint, const Model& base);

// Every stored tensor must find its place in the base.
std::shared_ptr<const Adapter> open_adapter(Checkpoint checkpoint, const Model& base, const AdapterOptions& options);

// What the readers of the two formats add to an adapter, besides its updates and settings.
struct FullTensors {
  Mapping replacements;                           // from stored tensors, on side 0, to parameters
  std::vector<std::pair<size_t, size_t>> copies;  // a parameter, and a stored tensor that must equal it
  bool keeps_tie = false;                         // a new embedding of a tied model is its head too
};
void add_replacements(Adapter& adapter, Mapping mapping, bool keeps_tie);
FullTensors read_peft(Adapter& adapter, const AdapterOptions& options);
FullTensors read_megatron(Adapter& adapter, const AdapterOptions& options);

}  // namespace mbridge

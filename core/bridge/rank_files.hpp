#pragma once

#include "core/bridge/saved_settings.hpp"
#include "core/bridge/tensor_audit.hpp"
#include "core/formats/torch_files.hpp"
#include "core/registry/description.hpp"

// Megatron's older format: `mp_rank_TP[_PP][_EP]/model_optim_rng.pt`, each with one rank's own state dictionaries.
namespace mbridge {

struct RankFiles {
  std::shared_ptr<TorchFiles> stored;  // names are "FOLDER/modelV.KEY"
  SavedSettings saved;
};

RankFiles open_rank_files(const Path& iteration);

// The shards of a checkpoint, sorted by the parameter that they belong to.
class RankShards {
 public:
  RankShards(const Source& stored, const SavedSettings& saved);

  // Of the embedding, padding included.
  int64_t vocabulary_rows() const;

  // Like match_keys. A replica that another rank also holds is not read.
  std::shared_ptr<Mapping> match(const Description& description, bool drop_mtp, TensorAudit& audit) const;

 private:
  struct Shard {
    size_t tensor;
    int64_t tensor_rank;
    int64_t expert;
  };
  void match_expert(size_t parameter, const Description& description, const std::vector<Shard>& shards,
                    Mapping& mapping, TensorAudit& audit) const;

  const Source& stored_;
  int64_t tensor_ranks_;
  bool ran_tied_;
  std::map<std::string, std::map<int64_t, std::vector<Shard>>> shards_;  // by parameter and expert
};

}  // namespace mbridge

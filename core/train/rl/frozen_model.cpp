#include "core/train/rl/frozen_model.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/train/data/tokenizer.hpp"

namespace mbridge::train::rl {
namespace {

graph::Task keeping_hidden(std::vector<std::byte>* kept) {
  return {.head = [kept](graph::Pass& pass, const graph::Node& /*node*/, const graph::Value& hidden) {
    const graph::Array dense = pass.executor.allocate({pass.runtime.dtype, hidden.rows, 1, hidden.width});
    pass.executor.copy(hidden, dense);
    pass.executor.read(dense, [kept, bytes = graph::bytes_of(dense)](const std::byte* values) {
      kept->assign(values, values + bytes);
    });
  }};
}

Holding holding_of(Trainer& trainer, int neighbours) {
  const Job& job = trainer.job;
  Holding holding{.advice = "That is for " + job.frozen->checkpoint.name + ". Lower train.micro_batch_size."};
  const char* how = "read from its files for each micro-batch, for lack of memory";
  size_t bytes = 0;
  for (const TensorInfo& tensor : job.frozen->parameters->tensors())
    bytes += element_count(tensor.shape) * size_of(job.dtype);
  if (job.frozen_is_base && holds_whole_model(trainer)) {
    holding.borrowed = &trainer.weights;
    how = "the trained model without its adapter";
  } else if (bytes + 2 * trainer.executor.bytes_by_purpose()["activations"] <
             trainer.executor.backend().free_bytes() / neighbours * 3 / 4) {
    holding.kind = Holding::Kind::loaded;
    how = "held in memory";
  }
  if (trainer.placement.world.own() == trainer.placement.world.size() - 1)
    log::info("the {}, {}, is {}", job.recipe.algorithm == "gkd" ? "teacher" : "reference", job.frozen->checkpoint.name,
              how);
  return holding;
}

graph::Bounds unpadded(graph::Bounds bounds) {
  bounds.multiple = 1;
  return bounds;
}

}  // namespace

bool holds_whole_model(const Trainer& trainer) {
  const parallel::Layout& layout = trainer.layout;
  const int ranks = trainer.placement.world.size();
  return layout.data() == ranks && trainer.placement.experts.size() == 1 &&
         (ranks == 1 || trainer.placement.sharding != graph::Sharding::everything);
}

FrozenModel::FrozenModel(Trainer& trainer, int neighbours)
    : predictor_(*trainer.job.frozen, trainer.job.dtype, trainer.executor.backend(), unpadded(trainer.runtime.bounds),
                 keeping_hidden(nullptr), holding_of(trainer, neighbours)) {}

std::vector<std::byte> FrozenModel::hidden(const graph::Batch& batch) {
  std::vector<std::byte> kept;
  if (!batch.ids.empty()) predictor_.run(batch, keeping_hidden(&kept));
  return kept;
}

void require_same_tokens(const Job& job, const Path& tokenizer) {
  const Path& other = job.frozen->checkpoint.hf_folder;
  if (!holds_tokenizer(tokenizer) || !holds_tokenizer(other) || equivalent(tokenizer, other)) return;
  Tokenizer own(tokenizer), frozen(other);
  const std::vector<std::string> ours = own.vocabulary(), theirs = frozen.vocabulary();
  const auto [here, there] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
  if (here == ours.end()) return;
  fail("{} has another tokenizer: the id {} is '{}' to the model that is trained, and {} to it",
       job.frozen->checkpoint.name, here - ours.begin(), printable(*here),
       there == theirs.end() ? "nothing" : "'" + printable(*there) + "'");
}

}  // namespace mbridge::train::rl

#include "core/train/feed.hpp"

#include "core/base/log.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge::train {

Feed::Feed(const Job& job, bool show_progress, int threads)
    : job(job),
      context{count_of(job.model.settings, "vocab_size"), job.tokenizer_folder,
              static_cast<uint64_t>(job.recipe.train.seed), show_progress, threads},
      data(open_data(job.recipe.dataset, context)) {
  if (const Json& longest = member(job.model.settings, "seq_length"); longest.is_number() && longest < bounds().tokens)
    log::warning("samples have up to {} tokens, and the model's config allows for {}", bounds().tokens,
                 mbridge::show(longest));
}

SampleBounds Feed::bounds() const {
  const Samples &training = *data.training, &validation = data.validation ? *data.validation : training;
  return {std::max(training.most_tokens(), validation.most_tokens()),
          std::max(training.most_documents(), validation.most_documents())};
}

std::string Feed::show(int64_t position) {
  return show_sample(data.training->at(position), job.recipe.dataset, context);
}

std::vector<graph::Batch> Feed::micro_batches(Samples& samples, const Trainer& trainer, int64_t first, int64_t end) {
  const std::lock_guard lock(mutex_);
  const int64_t size = job.recipe.train.micro_batch_size;
  const auto append = [](std::vector<int32_t>& to, const std::vector<int32_t>& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  std::vector<graph::Batch> batches(trainer.micro_batches);
  int64_t begin = first + trainer.layout.data_rank(trainer.placement.world.own()) * size;
  for (graph::Batch& batch : batches) {
    for (int64_t position = begin; position < std::min(begin + size, end); ++position) {
      const Sample sample = samples.at(position);
      append(batch.ids, sample.ids);
      append(batch.labels, sample.labels);
      append(batch.lengths, sample.lengths);
      batch.samples.push_back(static_cast<int32_t>(sample.ids.size()));
    }
    begin += trainer.layout.data() * size;
  }
  return batches;
}

}  // namespace mbridge::train

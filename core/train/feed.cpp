#include "core/train/feed.hpp"

#include "core/base/log.hpp"
#include "core/bridge/settings.hpp"
#include "core/train/freezing.hpp"

namespace mbridge::train {
namespace {

std::optional<ImageIntake> intake_of(const Job& job) {
  const auto& images = job.model.description.images;
  if (!images) return std::nullopt;
  const std::string& algorithm = job.recipe.algorithm;
  return ImageIntake{images->token, images->patch_width, images->merge, job.model.checkpoint.hf_folder,
                     job.scoring          ? "a classifier is trained only on text"
                     : algorithm == "sft" ? ""
                                          : fmt::format("algorithm={} takes only text", algorithm)};
}

}  // namespace

Feed::Feed(const Job& job, bool show_progress, int threads)
    : job(job),
      context{count_of(job.model.settings, "vocab_size"),
              job.tokenizer_folder,
              static_cast<uint64_t>(job.recipe.train.seed),
              show_progress,
              threads,
              job.recipe.algorithm == "grpo",
              intake_of(job),
              job.scoring},
      data(open_data(job.recipe.dataset, context)),
      repeats_(context.wants_prompts ? job.recipe.grpo.num_generations : 1) {
  if (context.images && data.training->most_images().images == 0) require_trained_language_model(job.graph);
  if (const Json& longest = member(job.model.settings, "seq_length"); longest.is_number() && longest < bounds().tokens)
    log::warning("samples have up to {} tokens, and the model's config allows for {}", bounds().tokens,
                 mbridge::show(longest));
}

SampleBounds Feed::bounds() const {
  const Samples &training = *data.training, &validation = data.validation ? *data.validation : training;
  const ImageLoad load = training.most_images().or_more(validation.most_images());
  return {std::max(training.most_tokens(), validation.most_tokens()),
          std::max(training.most_documents(), validation.most_documents()) * (job.scoring ? job.scoring->texts() : 1),
          load.patches, load.images, load.largest};
}

SampleBounds assumed_bounds(const Job& job) {
  const int64_t tokens = job.recipe.dataset.seq_length;
  const std::optional<ImageIntake> intake = intake_of(job);
  if (!intake || !intake->refusal.empty()) return {tokens, 1};
  const int64_t patches = tokens * intake->merge * intake->merge;
  return {tokens, 1, patches, 1, patches};
}

std::string Feed::show(int64_t position) {
  Sample sample = data.training->at(position);
  if (context.wants_prompts) {
    sample.ids.pop_back();
    sample.labels.assign(sample.ids.size(), kNoLabel);
    --sample.lengths[0];
  }
  return show_sample(sample, job.recipe.dataset, context);
}

Sample Feed::at(Samples& samples, int64_t position) {
  const std::lock_guard lock(mutex_);
  return samples.at(position / repeats_);
}

std::vector<std::vector<int64_t>> deal(const Trainer& trainer, int64_t count) {
  const int64_t size = trainer.job.recipe.train.micro_batch_size;
  std::vector<std::vector<int64_t>> hands(trainer.micro_batches);
  int64_t begin = trainer.layout.data_rank(trainer.placement.world.own()) * size;
  for (std::vector<int64_t>& hand : hands) {
    for (int64_t i = begin; i < std::min(begin + size, count); ++i) hand.push_back(i);
    begin += trainer.layout.data() * size;
  }
  return hands;
}

void append(Sample sample, graph::Batch& batch) {
  batch.ids.insert(batch.ids.end(), sample.ids.begin(), sample.ids.end());
  batch.labels.insert(batch.labels.end(), sample.labels.begin(), sample.labels.end());
  batch.lengths.insert(batch.lengths.end(), sample.lengths.begin(), sample.lengths.end());
  batch.targets.insert(batch.targets.end(), sample.targets.begin(), sample.targets.end());
  batch.samples.push_back(static_cast<int32_t>(sample.ids.size()));
  batch.grids.insert(batch.grids.end(), sample.grids.begin(), sample.grids.end());
  if (batch.patches.empty()) std::swap(batch.patches, sample.patches);
  batch.patches.insert(batch.patches.end(), sample.patches.begin(), sample.patches.end());
}

}  // namespace mbridge::train

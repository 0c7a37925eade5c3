#include "core/authoring/probe.hpp"

#include <cmath>
#include <numeric>

#include "core/bridge/settings.hpp"
#include "core/train/pool_boxes.hpp"
#include "core/train/random_weights.hpp"

namespace mbridge::authoring {
namespace {

using graph::Role;

// Two samples of packed documents. The longest crosses the chunks of 64 tokens in which recurrences are usually run.
const std::array<std::vector<int32_t>, 2> kDocuments{{{71, 5, 19}, {23, 10}}};

// For a model that takes them, each sample's images. Their sizes are in tokens.
struct Image {
  int32_t first_token, rows, columns;
};
const std::array<std::vector<Image>, 2> kImages{{{{3, 2, 3}, {80, 1, 2}}, {{5, 3, 1}}}};

train::SampleBounds bounds_of(const graph::Graph& graph) {
  if (!graph.images) return {.tokens = 95, .documents = 3};
  const int64_t square = graph.images->merge * graph.images->merge;
  return {.tokens = 95, .documents = 3, .patches = 8 * square, .images = 2, .largest_image = 6 * square};
}

// With these, Adam's first moment is the gradient, and the loss is the model's own and that of its MTP layers.
train::Recipe still_recipe() {
  train::Recipe recipe{.mixed_precision = "fp32"};
  recipe.train.global_batch_size = kDocuments.size();
  recipe.optimizer.adam_beta1 = recipe.optimizer.weight_decay = 0;
  recipe.optimizer.clip_grad = 1e30;
  recipe.model.moe_aux_loss_coeff = recipe.model.moe_router_bias_update_rate = 0;
  recipe.model.mtp_loss_scaling_factor = 1;
  return recipe;
}

// The usual start, and noise: enough to give a matrix's results the size of its inputs.
std::vector<float> drawn(const Source& start, const graph::Parameter& parameter, size_t index) {
  std::vector<float> values(element_count(parameter.shape));
  start.read(start.find(parameter.name).value(), Box::whole(parameter.shape),
             Strided::dense(reinterpret_cast<std::byte*>(values.data()), DType::f32, parameter.shape));
  const double reach = parameter.columns() > 1            ? std::sqrt(3.0 / static_cast<double>(parameter.columns()))
                       : parameter.role == Role::steering ? 0.02
                                                          : 0.3;
  // A recurrence starts with steps so short that its state hardly counts.
  const float kept = parameter.role == Role::dt_bias ? 0.5F : 1;
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = kept * values[i] + static_cast<float>(reach) * noise(~index, i);
  return values;
}

void add_images(graph::Batch& batch, size_t index, const Description::Images& images) {
  const auto merge = static_cast<int32_t>(images.merge);
  std::ranges::replace(batch.ids, images.token, images.token == 0 ? 1 : 0);
  for (const auto& [first_token, rows, columns] : kImages.at(index)) {
    std::fill_n(batch.ids.begin() + first_token, rows * columns, images.token);
    batch.grids.insert(batch.grids.end(), {1, rows * merge, columns * merge});
    for (int64_t left = images.patch_width * rows * columns * merge * merge; left > 0; --left)
      batch.patches.push_back(noise(index + kImages.size(), std::ssize(batch.patches)));
  }
}

graph::Batch sample(size_t index, int64_t vocabulary, const std::optional<Description::Images>& images) {
  graph::Batch batch{.lengths = kDocuments.at(index)};
  batch.samples = {std::accumulate(batch.lengths.begin(), batch.lengths.end(), 0)};
  for (int64_t t = 0; t < batch.samples[0]; ++t)
    batch.ids.push_back(static_cast<int32_t>((noise(index, t) + 1.0) / 2 * static_cast<double>(vocabulary)));
  batch.labels = batch.shifted(batch.ids, 1, -1);
  if (images) add_images(batch, index, *images);
  return batch;
}

double finite(double loss) {
  if (!std::isfinite(loss)) fail("the loss is not finite");
  return loss;
}

}  // namespace

Probe::Probe(const Subject& subject)
    : job{still_recipe(), subject.model, {*subject.model.architecture, subject.model.description}, DType::f32} {
  const std::shared_ptr<const Source> start = train::random_parameters(job.graph, job.model, 0);
  const auto source = std::make_shared<train::ComputedSource>();
  for (graph::Parameter& parameter : job.graph.parameters) {
    parameter.trainable = parameter.role != Role::steering && parameter.role != Role::carried;
    const size_t index = weights.size();
    weights.push_back(drawn(*start, parameter, index));
    source->add_by_runs({parameter.name, parameter.shape, DType::f32},
                        [this, index](int64_t first, int64_t count, float* out) {
                          std::copy_n(weights[index].begin() + first, count, out);
                        });
  }
  job.values = source;
}

std::unique_ptr<train::Trainer> Probe::trainer(const parallel::Layout& layout, int rank, Backend* backend) const {
  return std::make_unique<train::Trainer>(job, layout, rank, bounds_of(job.graph), backend,
                                          /*validates=*/layout.ranks == 1);
}

std::vector<graph::Batch> Probe::batches_of(const train::Trainer& trainer) const {
  std::vector<graph::Batch> batches;
  const parallel::Layout& layout = trainer.layout;
  for (size_t i = layout.data_rank(trainer.placement.world.own()); i < kDocuments.size(); i += layout.data())
    batches.push_back(sample(i, count_of(job.model.settings, "vocab_size"), job.graph.images));
  return batches;
}

double Probe::step(train::Trainer& trainer, Values& gradients) const {
  const train::StepResult result = trainer.step(batches_of(trainer), {}, 0);
  trainer.executor.synchronize();
  finite(result.loss + result.mtp_loss);
  if (!result.is_finite) fail("a gradient is not finite");
  const train::PoolBoxes boxes(trainer.weights.shards);
  for (const graph::Pool& pool : trainer.weights.pools()) {
    if (!pool.trainable) continue;
    float* const part = trainer.weights.own_part(pool, graph::State::mean).at<float>();
    for (const train::PoolBox& each : boxes.of_own_part(pool)) {
      const Strided whole = Strided::dense(reinterpret_cast<std::byte*>(gradients[each.parameter].data()), DType::f32,
                                           job.graph.parameters[each.parameter].shape);
      copy_box(each.box.size, {reinterpret_cast<std::byte*>(part + each.first), DType::f32, each.strides},
               whole.from(each.box.offset));
    }
  }
  return result.loss + result.mtp_loss;
}

// Validation is the cheaper pass, but leaves out multi-token prediction.
double Probe::loss(train::Trainer& trainer) const {
  const std::vector<graph::Batch> batches = batches_of(trainer);
  const train::StepResult result =
      job.graph.predictions() > 1 ? trainer.step(batches, {}, 0) : trainer.validate(batches);
  return finite(result.loss + result.mtp_loss);
}

Values Probe::zeros() const {
  Values all;
  for (const std::vector<float>& each : weights) all.emplace_back(each.size());
  return all;
}

double norm_of(const std::vector<float>& values) {
  return std::sqrt(
      std::accumulate(values.begin(), values.end(), 0.0, [](double sum, double value) { return sum + value * value; }));
}

}  // namespace mbridge::authoring

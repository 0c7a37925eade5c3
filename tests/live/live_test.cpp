// Streams of weights that lie in memory: a trainer's under many layouts, and shards on a device.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "core/backends/open_backend.hpp"
#include "core/parallel/thread_transport.hpp"
#include "core/train/computed_source.hpp"
#include "core/train/live/live_model.hpp"
#include "core/train/live/trainer_weights.hpp"

namespace mbridge::live {
namespace {

using Values = std::map<std::string, std::vector<float>>;
using Words = std::vector<std::string>;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kConfig = R"({"model_type": "qwen3_moe", "vocab_size": 203, "hidden_size": 48,
  "intermediate_size": 80, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 10,
  "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "tie_word_embeddings": true,
  "max_position_embeddings": 128})";
constexpr parallel::Seconds kPatience(60);

const Registry& registry() {
  static const Registry plugins({});
  return plugins;
}

struct Folder {
  Folder() { write_file(path / kConfigFile, kConfig); }
  ~Folder() { std::filesystem::remove_all(path); }

  Path path = Path(testing::TempDir()) / fmt::format("live_test.{}", getpid());
};

std::vector<float> floats_of(const Source& source, size_t tensor) {
  const Dims& shape = source.tensor(tensor).shape;
  std::vector<float> values(element_count(shape));
  source.read(tensor, Box::whole(shape), as_strided(values.data(), dense_strides(shape)));
  return values;
}

Values values_of(const Source& source) {
  Values all;
  for (size_t i = 0; i < source.tensors().size(); ++i) all[source.tensor(i).name] = floats_of(source, i);
  return all;
}

// `mask` turns a bucket's address into one that the host can read.
Values drain(WeightStream& stream, uintptr_t mask = ~uintptr_t{0}) {
  Values all;
  while (const std::shared_ptr<const Bucket> bucket = stream.next()) {
    const BucketPlan& plan = stream.buckets()[bucket->index];
    EXPECT_TRUE(plan.bytes <= stream.options().bucket_bytes || plan.offsets.size() == 1);
    for (size_t i = 0; bucket->data != nullptr && i < plan.offsets.size(); ++i) {
      const TensorInfo& tensor = stream.tensors()[plan.first + i];
      std::vector<float>& values = all[tensor.name] = std::vector<float>(element_count(tensor.shape));
      auto* data = reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(bucket->data) & mask);
      copy_box(tensor.shape, Strided::dense(data + plan.offsets[i], tensor.dtype, tensor.shape),
               as_strided(values.data(), dense_strides(tensor.shape)));
    }
  }
  return all;
}

// Every parameter, factors too, starts with values of its own. BF16 holds the base's, and not the factors'.
train::Job job_of(const Folder& folder, Words words) {
  words.insert(words.end(), {"model.config=" + folder.path.string(), "dataset.path=unused", "dataset.seq_length=8",
                             "train.global_batch_size=8", "train.micro_batch_size=1", "optimizer.lr=1e-3"});
  train::Recipe recipe = train::read_recipe({words.begin() + (words[0] == "lora" ? 1 : 0), words.end()});
  if (words[0] == "lora") recipe.peft.type = "lora";
  train::Job job = train::open_job(std::move(recipe), registry(), {});
  const auto values = std::make_shared<train::ComputedSource>();
  for (const graph::Parameter& parameter : job.graph.parameters) {
    const size_t seed = std::hash<std::string>()(parameter.name), levels = parameter.is_adapter() ? 4093 : 251;
    values->add_by_runs({parameter.name, parameter.shape, DType::f32}, [=](int64_t first, int64_t count, float* out) {
      for (int64_t at = first; at < first + count; ++at)
        *out++ = static_cast<float>((seed % 1000 + at * at / 3 + at) % levels) / 4096;
    });
  }
  job.model.parameters = job.values = values;
  return job;
}

void on_ranks(const train::Job& job, int ranks, const std::function<void(train::Trainer&, graph::Transport*)>& body) {
  parallel::run_on_threads(ranks, kPatience, [&](int rank, graph::Transport& transport) {
    const std::unique_ptr<Backend> backend = open_backend("cpu", 0, 1);
    train::Trainer trainer(job, job.layout(ranks), rank, {8, 1}, backend.get(), false);
    trainer.start(ranks > 1 ? &transport : nullptr);
    body(trainer, ranks > 1 ? &transport : nullptr);
  });
}

const std::vector<std::pair<int, Words>> kLayouts{
    {1, {}},
    {2, {"ddp.data_parallel_sharding_strategy=optim"}},
    {4, {"ddp.data_parallel_sharding_strategy=optim_grads_params", "model.tensor_model_parallel_size=2"}},
    {4, {"ddp.data_parallel_sharding_strategy=optim_grads_params", "model.pipeline_model_parallel_size=2"}},
    {8,
     {"model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2",
      "model.virtual_pipeline_model_parallel_size=2", "model.expert_model_parallel_size=2"}}};

TEST(TrainerWeights, EveryLayoutStreamsTheWholeModel) {
  const Folder folder;
  for (const auto& [ranks, words] : kLayouts) {
    const train::Job job = job_of(folder, words);
    const Values expected = values_of(*job.model.hf_view()), parameters = values_of(*job.values);
    on_ranks(job, ranks, [&](train::Trainer& trainer, graph::Transport* transport) {
      EXPECT_TRUE(drain(*stream_trainer(trainer, transport, {.bucket_bytes = 10'000})) == expected);
      const bool leads = trainer.placement.world.index == 0;
      EXPECT_TRUE(drain(*stream_trainer(trainer, transport, {.every_rank_receives = false})) ==
                  (leads ? expected : Values()));
      EXPECT_TRUE(values_of(*current_parameters(trainer, transport)) == parameters);
    });
  }
}

TEST(TrainerWeights, AnAdapterIsSentAloneWithAllItsBitsOrMerged) {
  const Folder folder;
  const std::string module = "model.layers.3.self_attn.o_proj", peft = "base_model.model." + module;
  std::optional<Values> first_merged;
  for (auto [ranks, words] : kLayouts) {
    words.insert(words.begin(), "lora");
    const train::Job job = job_of(folder, words);
    const Values base = values_of(*job.model.hf_view()), parameters = values_of(*job.values);
    const graph::Parameter& matrix = *std::ranges::find(
        job.graph.parameters, "decoder.layers.3.self_attention.linear_proj.weight", &graph::Parameter::name);
    const graph::LowRank& pair = matrix.adapters.at(0);
    const std::vector<float>&a = parameters.at(job.graph.parameters[pair.right].name),
          &b = parameters.at(job.graph.parameters[pair.left].name);
    on_ranks(job, ranks, [&](train::Trainer& trainer, graph::Transport* transport) {
      const Values alone = drain(*stream_trainer(trainer, transport, {.content = Content::adapter}));
      EXPECT_TRUE(alone.at(peft + ".lora_A.weight") == a && alone.at(peft + ".lora_B.weight") == b);
      EXPECT_TRUE(drain(*stream_trainer(trainer, transport, {.content = Content::model})) == base);

      const Values merged = drain(*stream_trainer(trainer, transport, {.bucket_bytes = 10'000, .dtype = DType::f32}));
      const Values whole = values_of(*current_parameters(trainer, transport));
      EXPECT_TRUE(whole.at(matrix.name) == merged.at(module + ".weight"));
      for (int64_t at = 0; at < element_count(matrix.shape); ++at) {
        double sum = base.at(module + ".weight")[at];
        for (int64_t k = 0; k < pair.rank; ++k)
          sum +=
              pair.scale * b[at / matrix.columns() * pair.rank + k] * a[k * matrix.columns() + at % matrix.columns()];
        EXPECT_NEAR(merged.at(module + ".weight")[at], sum, 1e-4);
      }
      if (!first_merged) first_merged = merged;  // on one rank
      EXPECT_TRUE(merged == *first_merged);
    });
  }
}

TEST(TrainerWeights, ARankThatGivesUpFailsTheOthersAndTheNextStreamWorks) {
  const Folder folder;
  const train::Job job = job_of(folder, {"model.tensor_model_parallel_size=2"});
  const Values expected = values_of(*job.model.hf_view());
  on_ranks(job, 4, [&](train::Trainer& trainer, graph::Transport* transport) {
    for (const int taken : {0, 1, 3}) {
      const auto stream = stream_trainer(trainer, transport, {.bucket_bytes = 10'000});
      for (int i = 0; stream->leads() && i < taken; ++i) stream->next();
      if (stream->leads()) continue;
      EXPECT_THAT([&] { drain(*stream); }, ThrowsMessage<Error>(HasSubstr("rank 0: it gave up")));
    }
    const Path written = folder.path / "written";
    stream_trainer(trainer, transport, {.bucket_bytes = 10'000, .max_shard_bytes = 70'000})->write({written});
    EXPECT_TRUE(values_of(*open_model(open_checkpoint({written}), {}, registry()).hf_view()) == expected);
    EXPECT_THAT([&] { stream_trainer(trainer, transport, {})->write({written}); },
                ThrowsMessage<Error>(HasSubstr("not empty")));
  });
}

// Its addresses cannot be read by the host, and its copies happen only when a stream is waited for.
class FarDevice final : public Backend {
 public:
  static constexpr uintptr_t kFar = uintptr_t{1} << 62;

  template <class T>
  static T* near(T* address) {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) & ~kFar);
  }

  std::string description() const override { return "far"; }
  size_t free_bytes() const override { return SIZE_MAX; }
  Buffer allocate(size_t bytes, Memory memory) override {
    allocations += memory == Memory::device ? 1 : 0;
    const auto address = reinterpret_cast<uintptr_t>(new std::byte[bytes]) | (memory == Memory::device ? kFar : 0);
    return {reinterpret_cast<std::byte*>(address), [](std::byte* data) { delete[] near(data); }};
  }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<Queue>(); }
  std::unique_ptr<Event> make_event() override { return nullptr; }
  OpPlan prepare(const ops::Op& /*op*/) override { return {}; }

  std::atomic<int> allocations = 0;

 private:
  struct Queue final : Stream {
    void copy(void* to, const void* from, size_t bytes) override { copies.emplace_back(near(to), near(from), bytes); }
    void synchronize() override {
      for (const auto& [to, from, bytes] : std::exchange(copies, {})) std::memcpy(to, from, bytes);
    }
    void run(const ops::Op& /*op*/, std::span<std::byte> /*workspace*/) override {}
    void fill(void* /*memory*/, uint8_t /*value*/, size_t /*bytes*/) override {}
    void record(Event& /*event*/) override {}
    void wait(const Event& /*event*/) override {}
    void* native_handle() override { return nullptr; }

    std::vector<std::tuple<void*, const void*, size_t>> copies;
  };
};

// Two of the ranks are as if each had a machine of its own.
TEST(LiveModel, ShardsWithGapsOnADeviceAreLoadedAndStreamedToIt) {
  const Folder folder;
  const train::Job job = job_of(folder, {"train.seed=1"});
  const Values expected = values_of(*job.model.hf_view());
  parallel::run_on_threads(4, kPatience, [&](int rank, graph::Transport& transport) {
    FarDevice device;
    std::vector<Buffer> memory;
    std::vector<Shard> shards;
    for (const TensorInfo& parameter : job.model.description.parameters()) {
      const int last = parameter.shape.rank() - 1;
      Box box = Box::whole(parameter.shape);
      box.offset[last] = rank % 2 * (box.size[last] /= 2);
      std::byte* data = memory.emplace_back(device.allocate(element_count(parameter.shape) * 2, Memory::device)).get();
      shards.push_back(
          {parameter.name, parameter.shape, box, Strided::dense(data, DType::bf16, parameter.shape), true, rank > 1});
    }
    const LiveModel model(job.model, shards, Naming::parameters,
                          {{{0, 1, 2, 3}, rank}, &transport, &device, /*shares_memory=*/rank == 0 || rank == 3});
    model.load(job.model);
    EXPECT_TRUE(drain(*model.stream({.bucket_bytes = 30'000})) == expected);

    device.allocations = 0;
    const auto stream = model.stream({.bucket_bytes = 30'000, .device = &device});
    EXPECT_TRUE(drain(*stream, ~FarDevice::kFar) == expected);
    EXPECT_GT(stream->buckets().size(), 6);
    EXPECT_LE(device.allocations, 2);
  });
}

TEST(WeightStream, FillsTheNextBucketMeanwhileAndNeverReusesOneThatIsHeld) {
  const Folder folder;
  const train::Job job = job_of(folder, {"train.seed=1"});
  FarDevice device;
  auto stream = stream_checkpoint(job.model, nullptr, {.bucket_bytes = 50'000, .device = &device});
  std::vector<std::shared_ptr<const Bucket>> held{stream->next()};
  for (int waited = 0; device.allocations < 2 && waited < 5000; ++waited) usleep(1000);
  EXPECT_EQ(device.allocations, 2);
  while (held.back()) held.push_back(stream->next());
  held.pop_back();
  stream.reset();
  std::set<std::byte*> addresses;
  for (const auto& bucket : held) addresses.insert(bucket->data);
  EXPECT_GT(held.size(), 4);
  EXPECT_EQ(addresses.size(), held.size());
}

}  // namespace
}  // namespace mbridge::live

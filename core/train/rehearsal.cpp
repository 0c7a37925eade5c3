#include "core/train/rehearsal.hpp"

#include <cmath>
#include <mutex>
#include <thread>

#include "core/base/text.hpp"
#include "core/base/threads.hpp"

namespace mbridge::train {
namespace {

using parallel::Layout;
using Record = graph::Collectives::Record;

int cores() { return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U)); }

std::map<std::string, size_t> bytes_sent(const Trainer& trainer) {
  std::map<std::string, size_t> bytes;
  for (const Record& record : trainer.each_micro_batch)
    bytes[std::string(record.purpose)] += record.bytes * trainer.micro_batches;
  for (const Record& record : trainer.each_step) bytes[std::string(record.purpose)] += record.bytes;
  if (trainer.layout.pipeline > 1) bytes["the micro-batches of the pipeline"] = trainer.pipeline.bytes_sent();
  return bytes;
}

// What each member of a group must do alike, and whether all members have been heard.
class Agreement {
 public:
  void add(const Trainer& trainer) {
    std::map<std::vector<int>, std::string> scripts;
    for (const auto* records : {&trainer.each_micro_batch, &trainer.each_step}) {
      for (const Record& r : *records)
        scripts[r.ranks] += fmt::format("{} {} {}\n", static_cast<int>(r.kind), r.purpose, r.bytes);
    }
    const int own = trainer.placement.world.own();
    for (const parallel::Timetable::Action& action : trainer.pipeline.timetable().actions) {
      if (action.peer < 0) continue;
      const int peer = own + (action.peer - trainer.placement.stage) * trainer.layout.stage_ranks();
      const bool sends = action.kind == parallel::Timetable::Action::Kind::send;
      // The negative entry keeps a pair's transfers apart from any collectives of the same two ranks.
      scripts[{sends ? own : peer, sends ? peer : own, -1}] += fmt::format("{} {}\n", action.micro_batch, action.chunk);
    }
    const std::lock_guard lock(mutex_);
    for (auto& [ranks, script] : scripts) {
      const size_t hash = std::hash<std::string>()(script);
      Heard& heard = groups_.try_emplace(ranks, Heard{hash, own}).first->second;
      if (heard.hash != hash) fail("ranks {} and {} would not make the same collectives", heard.first_rank, own);
      ++heard.members;
    }
  }

  size_t conclude() const {
    for (const auto& [ranks, heard] : groups_) {
      if (heard.members != ranks.size() - (ranks.back() < 0 ? 1 : 0))
        fail("rank {} would make collectives that others of its group do not", heard.first_rank);
    }
    return groups_.size();
  }

 private:
  struct Heard {
    size_t hash;
    int first_rank;
    size_t members = 0;
  };

  std::mutex mutex_;
  std::map<std::vector<int>, Heard> groups_;
};

Json describe_stage(const Trainer& trainer) {
  const graph::Graph& graph = trainer.job.graph;
  std::vector<std::string> parts;
  const std::vector<size_t> cuts = trainer.layout.boundaries(graph);
  for (int chunk = trainer.placement.stage; chunk < trainer.layout.chunks(); chunk += trainer.layout.pipeline) {
    const std::string &first = graph.segments[cuts[chunk]].name, &last = graph.segments[cuts[chunk + 1] - 1].name;
    parts.push_back(cuts[chunk + 1] - cuts[chunk] == 1 ? first : fmt::format("{} to {}", first, last));
  }
  int64_t experts = 0;
  for (size_t i = 0; i < graph.parameters.size(); ++i) {
    if (graph.parameters[i].has_experts && trainer.weights.shards.present[i])
      experts = trainer.weights.shards[i].shape[0];
  }
  const int first = trainer.placement.world.own();
  return {{"ranks", {first, first + trainer.layout.stage_ranks() - 1}},
          {"holds", parts},
          {"experts_per_rank", experts},
          {"micro_batches_in_flight", trainer.pipeline.timetable().slots},
          {"bytes", trainer.executor.total_bytes()},
          {"bytes_by_purpose", trainer.executor.bytes_by_purpose()},
          {"bytes_sent_per_step", bytes_sent(trainer)}};
}

// Plans the first rank of each stage, or for a first look those of the middle and the last stage.
Candidate try_layout(const Job& job, const Layout& layout, const SampleBounds& bounds, bool all_stages = true) {
  constexpr double kOperationsPerByte = 4000;  // about what a GPU computes while it sends a byte
  Candidate candidate{layout, job.recipe.model.recompute_granularity, 0, 0};
  double weights = 0;
  for (const graph::Parameter& each : job.graph.parameters) {
    const double used =
        each.has_experts ? job.model.settings.value("moe_router_topk", 1.0) / static_cast<double>(each.experts()) : 1;
    weights += used * static_cast<double>(element_count(each.shape));
  }
  const double operations = (candidate.recompute == "full" ? 8 : 6) * weights *
                            static_cast<double>(job.recipe.train.global_batch_size * bounds.tokens) / layout.ranks;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    if (!all_stages && stage != layout.pipeline / 2 && stage != layout.pipeline - 1) continue;
    const Trainer trainer(job, layout, stage * layout.stage_ranks(), bounds, nullptr, /*validates=*/false);
    double sent = 0;
    for (const auto& [purpose, bytes] : bytes_sent(trainer)) sent += static_cast<double>(bytes);
    candidate.bytes = std::max(candidate.bytes, trainer.executor.total_bytes());
    candidate.cost =
        std::max(candidate.cost, (operations + kOperationsPerByte * sent) / (1 - trainer.pipeline.timetable().bubble));
  }
  return candidate;
}

std::vector<int> divisors(int number, int most) {
  std::vector<int> all;
  for (int i = 1; i <= std::min(number, most); ++i) {
    if (number % i == 0) all.push_back(i);
  }
  return all;
}

// Each way to factor the ranks, with the given layout's other choices.
std::vector<Layout> factorings(const Job& job, const Layout& like, int most_tensor) {
  const bool has_experts = std::any_of(job.graph.parameters.begin(), job.graph.parameters.end(),
                                       [](const graph::Parameter& each) { return each.has_experts; });
  std::vector<Layout> all;
  for (const int pipeline : divisors(like.ranks, static_cast<int>(job.graph.main_segments()))) {
    const int stage_ranks = like.ranks / pipeline;
    for (const int tensor : divisors(stage_ranks, most_tensor)) {
      for (const int context : std::set{1, stage_ranks / tensor % like.context == 0 ? like.context : 1}) {
        for (const int expert : divisors(stage_ranks, has_experts ? 512 : 1))
          all.push_back(
              {like.ranks, tensor, context, pipeline, 1, expert, has_experts ? 1 : tensor, {}, {}, like.sharding});
      }
    }
  }
  return all;
}

}  // namespace

Json rehearse(const Job& job, const Layout& layout, const SampleBounds& bounds, Backend* backend) {
  Json stages = Json::array();
  double bubble = 0;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    const Trainer trainer(job, layout, stage * layout.stage_ranks(), bounds, backend, /*validates=*/false);
    stages.push_back(describe_stage(trainer));
    bubble = trainer.pipeline.timetable().bubble;
  }
  Agreement agreement;
  parallel_for(layout.ranks, cores(), [&](size_t rank, int /*worker*/) {
    agreement.add(Trainer(job, layout, static_cast<int>(rank), bounds, nullptr, /*validates=*/false));
  });
  return {{"layout", layout.describe()},
          {"ranks", layout.ranks},
          {"stages", stages},
          {"pipeline_bubble", bubble},
          {"groups_checked", agreement.conclude()}};
}

std::string Candidate::overrides(const Job& job) const {
  const Layout given = job.layout(layout.ranks);
  std::string text;
  const auto set = [&](bool differs, const std::string& key, const auto& value) {
    if (differs) text += fmt::format("{}={} ", key, value);
  };
  set(layout.tensor != given.tensor, "model.tensor_model_parallel_size", layout.tensor);
  set(layout.context != given.context, "model.context_parallel_size", layout.context);
  set(layout.pipeline != given.pipeline, "model.pipeline_model_parallel_size", layout.pipeline);
  set(given.virtual_stages > 1, "model.virtual_pipeline_model_parallel_size", 1);
  set(given.first_stage_layers.has_value(), "model.num_layers_in_first_pipeline_stage", "null");
  set(given.last_stage_layers.has_value(), "model.num_layers_in_last_pipeline_stage", "null");
  set(layout.expert != given.expert, "model.expert_model_parallel_size", layout.expert);
  set(layout.expert_tensor != job.recipe.model.expert_tensor_parallel_size.value_or(layout.tensor),
      "model.expert_tensor_parallel_size", layout.expert_tensor);
  set(layout.sharding != given.sharding, "ddp.data_parallel_sharding_strategy",
      layout.sharding == graph::Sharding::everything ? "optim_grads_params" : "optim");
  return text + "model.recompute_granularity=" + recompute;
}

std::vector<Candidate> fitting_layouts(const Job& job, int ranks, const SampleBounds& bounds, size_t memory,
                                       size_t most) {
  std::map<std::string, Job> jobs{{"selective", job}, {"full", job}};
  std::vector<Candidate> candidates;
  for (auto& [recompute, changed] : jobs) {
    changed.recipe.model.recompute_granularity = recompute;
    for (Layout layout : factorings(job, job.layout(ranks), 8)) {
      layout.sharding = graph::Sharding::optimizer;
      candidates.push_back({layout, recompute});
      layout.sharding = graph::Sharding::everything;
      if (layout.pipeline == 1 && ranks > 1) candidates.push_back({layout, recompute});
    }
  }
  const auto plan = [&](Candidate& candidate, bool all_stages) {
    try {
      candidate = try_layout(jobs.at(candidate.recompute), candidate.layout, bounds, all_stages);
    } catch (const Error&) {
      candidate.bytes = SIZE_MAX;  // it cannot be
    }
  };
  const auto by_cost = [](const Candidate& a, const Candidate& b) {
    return std::tie(a.cost, a.bytes) < std::tie(b.cost, b.bytes);
  };
  parallel_for(candidates.size(), cores(),
               [&](size_t i, int /*worker*/) { plan(candidates[i], /*all_stages=*/false); });
  std::sort(candidates.begin(), candidates.end(), by_cost);
  std::vector<Candidate> fitting;
  for (size_t i = 0; i < candidates.size() && fitting.size() < most; ++i) {
    if (candidates[i].bytes <= memory) plan(candidates[i], /*all_stages=*/true);
    if (candidates[i].bytes <= memory) fitting.push_back(candidates[i]);
  }
  std::sort(fitting.begin(), fitting.end(), by_cost);
  return fitting;
}

void require_possible(const Job& job, const Layout& layout, const SampleBounds& bounds) {
  std::string problem;
  try {
    for (int stage = 0; stage < layout.pipeline; ++stage)
      Trainer(job, layout, stage * layout.stage_ranks(), bounds, nullptr, /*validates=*/false);
    return;
  } catch (const Error& error) {
    problem = error.what();
  }
  const auto distance = [&](const Layout& other) {
    const auto apart = [&](int Layout::*size) {
      return std::abs(std::log2(static_cast<double>(layout.*size) / other.*size));
    };
    return apart(&Layout::tensor) + apart(&Layout::context) + apart(&Layout::pipeline) + apart(&Layout::expert);
  };
  std::vector<Layout> others = factorings(job, layout, layout.ranks);
  std::stable_sort(others.begin(), others.end(),
                   [&](const Layout& a, const Layout& b) { return distance(a) < distance(b); });
  std::vector<std::string> nearest;
  for (size_t i = 0; i < others.size() && nearest.size() < 3; ++i) {
    try {
      nearest.push_back(try_layout(job, others[i], bounds).layout.describe());
    } catch (const Error&) {
      continue;  // nor can that
    }
  }
  if (nearest.empty()) fail("{}", problem);
  fail("the layout {} cannot be: {}. The nearest on {} rank{}: {}.", layout.describe(), problem, layout.ranks,
       layout.ranks == 1 ? "" : "s", list_some(nearest));
}

}  // namespace mbridge::train

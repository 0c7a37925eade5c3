#include "core/train/saver.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/io/image_writer.hpp"
#include "core/train/adapter_bridge.hpp"
#include "core/train/resuming.hpp"

namespace mbridge::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSafetensorsFolder = "safetensors";

Path part_index(const Path& folder, int rank) { return folder / fmt::format("{}.{}", torch_dist::kIndexFile, rank); }

torch_dist::Index write_chunks(torch_dist::Writer& writer, const Path& folder) {
  auto [images, index] = writer.finish();
  create_files(folder, images);
  Progress unshown("save", 0, /*shown=*/false);
  ImageWriter(folder, images, kDefaultThreads, 64 << 20).write(spans_to_write(images, {}), unshown);
  return std::move(index);
}

IterationFiles model_files(const Job& job) {
  // An export narrows only what the run had to widen. What the files kept in float32 stays so.
  HfLayout layout = job.model.hf_layout;
  layout.forms = job.model.description.forms;
  layout.dtype = job.dtype;
  std::erase_if(layout.other_dtypes, [](const auto& entry) { return entry.second != DType::f32; });
  return model_iteration_files(job.model, job.dtype, layout,
                               make_provenance("train", job.model.checkpoint, job.model.architecture, Json::object()));
}

// Megatron's form of an adapter is made from the factors that the ranks have just written.
IterationFiles add_adapter(const Job& job, const Path& folder, int part, torch_dist::Index& index) {
  const Checkpoint factors{.name = job.recipe.checkpoint.save,
                           .folder = folder,
                           .format = "torch_dist",
                           .stored = std::make_shared<torch_dist::Reader>(folder, index)};
  const std::shared_ptr<Adapter> adapter = adapter_of(job.graph, job.model, factors, kMasterPrefix);
  adapter->dropout = job.adapter_dropout;
  adapter->peft_layout = job.peft_layout;
  AdapterIteration iteration = plan_trained_adapter(job.model, adapter);
  torch_dist::Writer writer(*iteration.tensors, "", part);
  for (const KeyPlan::Chunk& chunk : iteration.keys.chunks) writer.add_chunk(chunk.key, chunk.box);
  merge_index(index, write_chunks(writer, folder));
  iteration.tensors->confirm_reads();
  iteration.files.provenance["command"] = "train";
  for (const SideFile& file : job.model.side_files) {
    if (is_tokenizer_file(file.name)) iteration.files.carried.push_back(file);
  }
  return std::move(iteration.files);
}

uint64_t bytes_of_a_save(const Job& job) {
  uint64_t bytes = 0;
  for (const graph::Parameter& parameter : job.graph.parameters) {
    const int weights = job.trains_adapter ? 4 : size_of(job.dtype),
              masters = job.dtype != DType::f32 || job.trains_adapter ? 4 : 0;
    const int stored = weights * (job.recipe.checkpoint.save_safetensors ? 2 : 1);
    const int each = stored + (job.recipe.checkpoint.save_optim ? masters + 8 : 0);
    bytes += element_count(parameter.shape) * (parameter.trainable ? each : job.trains_adapter ? 0 : stored);
  }
  return bytes;
}

}  // namespace

Descriptor claim_run_folder(const Job& job) {
  const Path run = job.recipe.checkpoint.save;
  if (fs::exists(run) && !fs::is_directory(run)) fail("checkpoint.save is {}, which is not a folder", run.string());
  if (fs::exists(run / kConfigFile) || fs::exists(run / kPeftConfigFile) || (fs::exists(run) && is_iteration(run)))
    fail("checkpoint.save is {}, which holds a model. Give the run a folder of its own.", run.string());
  const bool is_resumed_here = job.saved_state && fs::exists(run) && lies_under(job.recipe.checkpoint.load, run);
  for (const Iteration& iteration : fs::exists(run) ? list_iterations(run) : std::vector<Iteration>()) {
    if (is_resumed_here && iteration.number <= job.position.iteration) continue;
    fail(
        "{} exists already, and is never replaced. {}, or choose another checkpoint.save.", iteration.folder.string(),
        is_resumed_here ? "Move it away to go back to an earlier iteration" : "Set checkpoint.load to resume that run");
  }
  fs::create_directories(run);
  Descriptor lock(open(run.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock || access(run.c_str(), W_OK) != 0) fail_errno("cannot write to {}", run.string());
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("another run is saving into {}", run.string());

  for (const std::string& name : list_folder(run)) {
    if (name.starts_with(".iter_") && name.ends_with(".partial"))
      fs::remove_all(run / name);  // a save that was cut short
  }
  // Those of an attempt that saved nothing, or of another program.
  for (const std::string log : {"metrics", "completions"}) {
    for (int number = 1; !is_resumed_here && fs::exists(run / (log + ".jsonl")); ++number) {
      const Path aside = run / fmt::format("{}.{}.jsonl", log, number);
      if (!fs::exists(aside)) fs::rename(run / (log + ".jsonl"), aside);
    }
  }
  if (const uint64_t free = Staging(run / "room", "").free_bytes(); free < bytes_of_a_save(job))
    fail("a save needs {}, and the disk of {} has {} free", format_bytes(bytes_of_a_save(job)), run.string(),
         format_bytes(free));
  return lock;
}

Saver::Saver(Trainer& trainer, const Registry& registry, Team& team)
    : trainer_(trainer),
      registry_(registry),
      team_(team),
      run_(trainer.job.recipe.checkpoint.save),
      snapshot_(trainer) {}

void Saver::begin(const Position& position, bool prunes) {
  finish();
  prunes_ = prunes;
  position_ = position;
  staging_.emplace(run_ / iteration_name(position.iteration), "save");
  if (team_.leads()) staging_->claim();
  snapshot_.take();
  team_.barrier();
  writing_ = std::async(std::launch::async, [this] { write_part(); });
  if (!snapshot_.is_copy()) finish();
}

bool Saver::is_writing() const {
  return writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Saver::write_part() {
  snapshot_.require_finite();
  if (!fs::exists(staging_->output()))
    fail("{} is not there. Either rank 0 has failed and removed it, or this rank sees another folder.",
         staging_->output().string());
  torch_dist::Writer writer(snapshot_.tensors(), "", team_.rank());
  if (team_.leads()) add_extra_states(snapshot_.model_keys(), writer);
  snapshot_.add_chunks(writer);
  write_file(part_index(staging_->output(), team_.rank()), write_index(write_chunks(writer, staging_->output())));
}

void Saver::finish() {
  if (!is_open()) return;
  try {
    writing_.get();
    team_.barrier();
    if (team_.leads()) complete();
  } catch (const std::exception&) {
    staging_->discard();
    throw;
  }
  team_.barrier();
  staging_.reset();
  if (trainer_.job.recipe.checkpoint.save_safetensors) export_safetensors();
  if (team_.leads() && prunes_) forget_old_iterations();
}

void Saver::complete() {
  const Job& job = trainer_.job;
  const Path folder = staging_->output();
  torch_dist::Index index;
  for (int rank = 0; rank < team_.size(); ++rank) {
    merge_index(index, torch_dist::read_index(InputFile(part_index(folder, rank)), torch_dist::OptimizerState::kept));
    fs::remove(part_index(folder, rank));
  }
  // Opening it checks that the ranks' chunks cover every tensor exactly.
  const torch_dist::Reader whole(folder, index);
  IterationFiles files = job.trains_adapter ? add_adapter(job, folder, team_.size(), index) : model_files(job);
  if (const auto& tokens = job.recipe.dataset.new_special_tokens; !tokens.empty())
    files.provenance[kNewTokensKey] = tokens;
  files.provenance[kTrainingKey] = record_of(job, position_);
  for (const SideFile& file : side_files_of(files, "", position_.iteration, index)) file.write(folder);
  staging_->commit(/*overwrite=*/false);

  const Path tracker = run_ / fmt::format(".{}.new", kTrackerFile);
  write_file(tracker, std::to_string(position_.iteration));
  fs::rename(tracker, run_ / kTrackerFile);
  sync_path(run_);
  log::info("saved {}", staging_->destination().string());
}

void Saver::export_safetensors() {
  const std::string name = iteration_name(position_.iteration);
  const Checkpoint saved = open_checkpoint({.name = run_ / name, .prefers_megatron = true});
  const ConversionOptions options{.output = {.destination = run_ / kSafetensorsFolder / name, .overwrite = true}};
  if (trainer_.job.trains_adapter) {
    write_output(plan_adapter_export(open_adapter(saved, trainer_.job.model, {}), {}, options), options.output, team_);
  } else {
    const Model model = open_model(saved, {}, registry_);
    write_output(plan_export(model, options), options.output, team_);
  }
  if (team_.leads()) log::info("saved {}", options.output.destination.string());
}

// Each is hidden first, so that a kill cannot leave half of one in view.
void Saver::forget_old_iterations() const {
  const int64_t kept = trainer_.job.recipe.checkpoint.most_recent_k;
  const std::vector<Iteration> all = list_iterations(run_);
  for (int64_t i = 0; kept > 0 && i + kept < std::ssize(all); ++i) {
    const std::string name = all[i].folder.filename();
    const Path hidden = run_ / fmt::format(".{}.partial", name);
    fs::rename(all[i].folder, hidden);
    fs::remove_all(hidden);
    fs::remove_all(run_ / kSafetensorsFolder / name);
  }
}

}  // namespace mbridge::train

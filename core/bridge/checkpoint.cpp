#include "core/bridge/checkpoint.hpp"

#include "core/base/log.hpp"
#include "core/bridge/common_state.hpp"
#include "core/bridge/provenance.hpp"
#include "core/bridge/rank_files.hpp"
#include "core/bridge/run_config.hpp"
#include "core/bridge/saved_arguments.hpp"
#include "core/bridge/side_files.hpp"
#include "core/formats/hf_weights.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/safetensors.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/formats/torch_files.hpp"
#include "core/io/hub/hub.hpp"
#include "core/io/progress.hpp"
#include "core/io/temporary_folder.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

hub::Snapshot fetch(const Location& location, std::shared_ptr<void>& scratch) {
  Progress progress("download", 0, location.show_progress);
  const hub::Request request{location.name, location.revision, location.need != Need::side_files,
                             [&](uint64_t done, uint64_t total) { progress.reach(done, total); }};
  if (location.need != Need::headers) return hub::resolve(request);
  const auto folder = std::make_shared<TemporaryFolder>();
  scratch = folder;
  return hub::resolve_headers(request, folder->path());
}

void open_hf(Checkpoint& checkpoint, Need need) {
  const std::string folder = checkpoint.folder.string();
  if (!fs::exists(checkpoint.folder / kConfigFile)) {
    if (fs::exists(checkpoint.folder / kPeftConfigFile))
      fail("{} is a PEFT adapter, not a model. Give it to merge-lora, or to import as --adapter.", folder);
    fail("{} has no {}, and no Megatron iteration either. Is it the model's own folder?", folder, kConfigFile);
  }
  checkpoint.hf_folder = checkpoint.folder;
  try {
    HfWeights weights = open_hf_weights(checkpoint.folder);
    if (!weights.source)
      fail("{} has no weights: neither model.safetensors, pytorch_model.bin, nor an index of shards", folder);
    checkpoint.stored = std::move(weights.source);
    checkpoint.format = weights.format;
  } catch (const Error& error) {
    if (need != Need::side_files) throw;
    log::debug("only the config and side files of {} are used: {}", folder, error.what());
  }
}

void open_peft(Checkpoint& checkpoint) {
  checkpoint.format = kPeftFormat;
  if (const Path file = checkpoint.folder / kPeftWeightsFile; fs::exists(fs::symlink_status(file))) {
    const auto reader = std::make_shared<safetensors::Reader>();
    reader->add_file(file);
    checkpoint.stored = reader;
  } else if (const Path pickled = checkpoint.folder / "adapter_model.bin"; fs::exists(pickled)) {
    const auto reader = std::make_shared<TorchFiles>();
    reader->add_file(pickled, [](const std::string& keys) { return keys; });
    checkpoint.stored = reader;
  } else {
    fail("{} has neither {} nor adapter_model.bin", checkpoint.name, kPeftWeightsFile);
  }
}

SavedSettings read_saved_settings(const Checkpoint& checkpoint) {
  const Path& folder = checkpoint.folder;
  if (fs::exists(folder / kRunConfigFile)) return read_run_config(folder / kRunConfigFile);
  return settings_from_arguments(saved_arguments(checkpoint), "the arguments saved in " + folder.string());
}

void open_megatron(Checkpoint& checkpoint, std::optional<int64_t> number) {
  const Iteration iteration = find_iteration(checkpoint.folder, number);
  checkpoint.folder = iteration.folder;
  checkpoint.iteration = iteration.number;
  if (iteration.format == Iteration::Format::per_rank) {
    RankFiles files = open_rank_files(iteration.folder);
    checkpoint.format = "mp_rank";
    checkpoint.stored = std::move(files.stored);
    checkpoint.saved = std::move(files.saved);
  } else {
    checkpoint.format = "torch_dist";
    checkpoint.stored = std::make_shared<torch_dist::Reader>(iteration.folder);
    checkpoint.saved = read_saved_settings(checkpoint);
  }
  const Path carried = iteration.folder / kCarriedFolder;
  if (!fs::exists(carried / kConfigFile)) return;
  if (!lies_under(carried, iteration.folder)) fail("{} is a link that leads out of the checkpoint", carried.string());
  checkpoint.hf_folder = carried;
}

}  // namespace

Checkpoint locate(const Location& location) {
  Checkpoint checkpoint{.name = location.name, .folder = location.name};
  if (fs::is_directory(checkpoint.folder)) {
    if (!location.revision.empty())
      log::warning("{} is a local folder, so --hf-revision does not apply to it", location.name);
    return checkpoint;
  }
  if (fs::exists(checkpoint.folder)) fail("{} is a file. Name the folder that holds the checkpoint.", location.name);
  // A mistyped path to a run is far likelier than a run on the hub, and its name should not be sent there.
  const bool looks_local = location.prefers_megatron &&
                           (!checkpoint.folder.has_parent_path() || fs::exists(checkpoint.folder.parent_path()));
  if (looks_local || !hub::is_model_id(location.name)) fail("{} does not exist", location.name);
  try {
    hub::Snapshot snapshot = fetch(location, checkpoint.scratch);
    checkpoint.folder = std::move(snapshot.folder);
    checkpoint.commit = std::move(snapshot.commit);
  } catch (const Error& error) {
    fail("there is no folder {}, and it cannot be had from the hub: {}", location.name, error.what());
  }
  return checkpoint;
}

Checkpoint open_checkpoint(const Location& location) {
  Checkpoint checkpoint = locate(location);
  // Trainers may save both formats side by side, or a config beside their iterations.
  const bool has_hf_weights =
      fs::exists(checkpoint.folder / "model.safetensors") || fs::exists(checkpoint.folder / kSafetensorsIndex);
  const bool wants_hf = !location.iteration && fs::exists(checkpoint.folder / kConfigFile) &&
                        (has_hf_weights || location.need == Need::side_files);
  const bool wants_peft = !location.iteration && fs::exists(checkpoint.folder / kPeftConfigFile) &&
                          (location.wanted == Wanted::adapter || (location.wanted == Wanted::either && !wants_hf));
  checkpoint.is_megatron =
      !((wants_hf || wants_peft) && !location.prefers_megatron) && is_megatron_checkpoint(checkpoint.folder);
  if (checkpoint.is_megatron) {
    open_megatron(checkpoint, location.iteration);
  } else {
    if (location.iteration)
      fail("{} has no iteration {}: it is not a Megatron run", location.name, *location.iteration);
    if (location.wanted == Wanted::adapter && !wants_peft)
      fail("{} is not an adapter: it has no {}, and no Megatron iteration", location.name, kPeftConfigFile);
    wants_peft ? open_peft(checkpoint) : open_hf(checkpoint, location.need);
  }
  checkpoint.provenance = read_provenance(checkpoint.folder);
  return checkpoint;
}

Json saved_arguments(const Checkpoint& checkpoint) {
  const auto* reader = dynamic_cast<const torch_dist::Reader*>(checkpoint.stored.get());
  if (reader == nullptr) return Json::object();
  if (const Path file = checkpoint.folder / kCommonFile; fs::exists(file)) return read_saved_arguments(InputFile(file));
  for (const torch_dist::Index::Object& object : reader->objects()) {
    if (!object.key.starts_with("common_state/")) continue;
    const std::string archive = reader->read_object(object);
    return read_saved_arguments(MemoryBytes(archive, reader->files().path(object.file).string()));
  }
  return Json::object();
}

DType main_dtype(const Source& source) {
  std::map<DType, int64_t> elements;
  for (const TensorInfo& tensor : source.tensors()) elements[tensor.dtype] += element_count(tensor.shape);
  const auto most = std::max_element(elements.begin(), elements.end(),
                                     [](const auto& a, const auto& b) { return a.second < b.second; });
  return most == elements.end() ? DType::bf16 : most->first;
}

}  // namespace mbridge

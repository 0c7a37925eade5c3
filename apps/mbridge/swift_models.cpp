#include "apps/mbridge/swift_models.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/checkpoint.hpp"
#include "core/bridge/side_files.hpp"
#include "core/formats/run_folder.hpp"
#include "core/io/hub/hub.hpp"

namespace mbridge::app::swift {
namespace {

namespace fs = std::filesystem;

Json read_object(const Path& file) { return parse_json_object(read_text(file), file.string()); }

std::string text_in(const Json& object, const char* key) {
  return member(object, key).is_string() ? object[key].get<std::string>() : "";
}

Path without_last_slash(const Path& folder) { return (folder / "").lexically_normal().parent_path(); }

// A hub id stays as it is.
Json lasting_name(const std::string& name) {
  if (name.empty()) return {};
  return fs::exists(name) ? without_last_slash(fs::absolute(name)).string() : name;
}

}  // namespace

std::string iteration_in(const std::string& folder) {
  if (folder.empty()) return {};
  if (!is_megatron_checkpoint(folder)) fail("{} is not the folder of a Megatron checkpoint", folder);
  const Path tracker = Path(folder) / kTrackerFile;
  return find_iteration(folder, fs::exists(tracker) ? parse_integer(trim(read_text(tracker))) : std::nullopt).folder;
}

std::string adapter_of(Flags& flags, const char* peft_flag, const char* mcore_flag) {
  const Words adapters = flags.list(peft_flag);
  if (adapters.size() + (flags.given(mcore_flag) ? 1 : 0) > 1)
    refuse("--{} and --{} take one adapter between them", peft_flag, mcore_flag);
  return adapters.empty() ? iteration_in(flags.text(mcore_flag)) : adapters[0];
}

Models::Models(Flags& flags)
    : model(flags.text("model")),
      revision(flags.text("model_revision")),
      adapter(adapter_of(flags, "adapters", "mcore_adapter")),
      adapter_is_mcore(flags.given("mcore_adapter")) {
  std::string mcore = flags.text("mcore_model");
  for (const std::string& name :
       {model.empty() ? mcore : model, adapter_is_mcore ? flags.text("mcore_adapter") : adapter})
    if (!name.empty() && fs::exists(Path(name) / kArgumentsFile)) checkpoint = without_last_slash(fs::absolute(name));
  if (!checkpoint.empty()) saved = read_object(checkpoint / kArgumentsFile);
  // An adapter belongs to the weights that it was trained on, and for those --model may have given only the config.
  if (mcore.empty() && !adapter.empty() && text_in(saved, "tuner_type") != "full" &&
      (model.empty() || lasting_name(model) == member(saved, "model")))
    mcore = text_in(saved, "mcore_model");
  if (model.empty()) {
    model = text_in(saved, "model");
    if (revision.empty()) revision = text_in(saved, "model_revision");
  }
  if (model.empty() && mcore.empty()) refuse("name a model with --model or --mcore_model");
  short_name = without_last_slash(fs::absolute(model.empty() ? mcore : model)).filename();

  mcore_model = iteration_in(mcore);
  const bool asks_for_hf_hub = flags.on("use_hf") || environment("USE_HF") == "1";
  if (const Path carried = Path(mcore_model) / kCarriedFolder / kConfigFile; !mcore.empty() && fs::exists(carried)) {
    config = read_object(carried);
  } else if (!model.empty()) {
    if (!asks_for_hf_hub && !fs::exists(model) && hub::is_model_id(model))
      log::info("{} is looked for on the Hugging Face hub, and not on ModelScope", model);
    config = read_object(locate({.name = model, .revision = revision, .need = Need::side_files}).folder / kConfigFile);
    needs_model_for_config = !mcore.empty();
  }
}

const Json& Models::text_setting(const char* key) const {
  return member(config.contains(key) ? config : member(config, "text_config"), key);
}

bool Models::keeps_mtp(Flags& flags) const {
  const Json asked = flags.get("mtp_num_layers");
  const Json& own = text_setting("num_nextn_predict_layers");
  if (!truthy(asked) && truthy(own))
    log::warning("without --mtp_num_layers, the multi-token prediction layers are left out, as in ms-swift");
  if (truthy(asked) && asked != (own.is_null() ? Json(1) : own))
    refuse("--mtp_num_layers is {}, and mbridge can only keep the layers that the model has", show(asked));
  return truthy(asked);
}

std::string Models::base(const Path& copy, bool drops_mtp, std::vector<Words>& steps) const {
  if (!needs_model_for_config) return mcore_model.empty() ? model : mcore_model;
  Words& step = steps.emplace_back(
      Words{"export", "--megatron-path", mcore_model, "--hf-model", model, "--hf-path", copy, "--overwrite"});
  if (drops_mtp) step.emplace_back("--drop-mtp");
  add_revision(step);
  return copy;
}

void Models::add_revision(Words& command) const {
  if (!revision.empty()) command.insert(command.end(), {"--hf-revision", revision});
}

void Models::add_to(Json& arguments) const {
  arguments["model"] = lasting_name(model);
  arguments["mcore_model"] = lasting_name(mcore_model);
  // ms-swift wants the folder above, which is exact only if it has one iteration.
  if (!mcore_model.empty()) {
    const Path above = without_last_slash(fs::absolute(mcore_model)).parent_path();
    if (fs::exists(above / kTrackerFile) && list_iterations(above).size() == 1)
      arguments["mcore_model"] = above.string();
  }
  if (!revision.empty()) arguments["model_revision"] = revision;
}

}  // namespace mbridge::app::swift

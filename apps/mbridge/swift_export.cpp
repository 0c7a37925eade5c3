#include <algorithm>

#include "apps/mbridge/swift_plan.hpp"

namespace mbridge::app::swift {
namespace {

namespace fs = std::filesystem;

void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

class Export {
 public:
  explicit Export(Flags& flags) : flags_(flags), to_hf_(direction(flags)), models_(flags) {
    merges_ = flags.given("merge_lora") ? flags.on("merge_lora") : to_hf_;
    if (models_.adapter.empty()) flags.set_aside("merge_lora", "there is no adapter");
    // Only layers that were never loaded would be missing, so to save them is to keep them.
    drops_mtp_ = !flags.on("save_missing_weights") && !models_.keeps_mtp(flags);
    if (flags.on("save_missing_weights")) flags.set_aside("mtp_num_layers", "all weights are kept");
    choose_output();
  }

  Plan plan() && {
    Words command = models_.adapter.empty() ? convert_model() : merges_ ? merge() : convert_adapter();
    for (const auto& [option, value] : flags_.mapped(Group::exporting)) {
      if (value == true) command.push_back(option);
      if (value.is_number()) append(command, {option, value.dump()});
    }
    if (flags_.given("torch_dtype")) append(command, {"--torch-dtype", flags_.text("torch_dtype")});
    if (!to_hf_) flags_.set_aside("max_shard_size", "no safetensors are written");
    if (to_hf_ && flags_.given("max_shard_size")) append(command, {"--max-shard-size", flags_.text("max_shard_size")});
    plan_.steps.push_back(finished(std::move(command)));
    flags_.account_for_the_rest();

    const bool is_adapter = !models_.adapter.empty() && !merges_;
    plan_.after = [arguments = arguments(is_adapter), file = output_ / kArgumentsFile,
                   has_own = is_adapter && !to_hf_]() mutable {
      // An import may have changed the adapter's rank.
      if (has_own) arguments.update(parse_json_object(read_text(file), file.string()));
      write_file(file, dump_json(arguments));
      return 0;
    };
    return std::move(plan_);
  }

 private:
  static bool direction(Flags& flags) {
    if (flags.on("to_hf") == flags.on("to_mcore")) refuse("give one of --to_hf true and --to_mcore true");
    return flags.on("to_hf");
  }

  void choose_output() {
    const std::string stem = models_.checkpoint.empty() ? models_.short_name : models_.checkpoint.string();
    const std::string given = flags_.text("output_dir");
    output_ = (fs::absolute(given.empty() ? stem + (to_hf_ ? "-hf" : "-mcore") : given) / "").parent_path();
    // ms-swift would write among the files that are there, where our commands could only replace them all.
    if (const bool may_exist = flags_.on("exist_ok"); fs::exists(output_) && !(may_exist && fs::is_empty(output_)))
      fail("{} exists already. Choose another --output_dir; --exist_ok allows only an empty one.", output_.string());
    plan_.scratch = output_.parent_path() / fmt::format(".{}.steps", output_.filename().string());
  }

  Words finished(Words command) const {
    if (drops_mtp_) command.emplace_back("--drop-mtp");
    if (std::ranges::count(command, models_.model) > 0) models_.add_revision(command);
    return command;
  }

  std::string base() { return models_.base(plan_.scratch / "base", drops_mtp_, plan_.steps); }

  Words import_of(const std::string& model) const {
    Words command{"import", "--hf-model", model, "--megatron-path", output_};
    if (models_.takes_images()) append(command, {"--tower-layout", "swift"});
    return command;
  }

  Words convert_model() {
    if (!to_hf_ && flags_.given("model") && flags_.given("mcore_model"))
      refuse("--to_mcore converts one model: give --model or --mcore_model");
    if (!to_hf_) return import_of(flags_.given("model") ? models_.model : base());
    const std::string source = models_.mcore_model.empty() ? models_.model : models_.mcore_model;
    Words command{"export", "--megatron-path", source, "--hf-path", output_};
    if (!models_.mcore_model.empty() && (models_.needs_model_for_config || flags_.given("model")))
      append(command, {"--hf-model", models_.model});
    return command;
  }

  Words convert_adapter() {
    if (!to_hf_) {
      Words command{"import", "--hf-model", base(), "--adapter", models_.adapter};
      append(command, {"--megatron-path", output_, "--adapter-layout", "swift"});
      return command;
    }
    if (!models_.adapter_is_mcore) refuse("--adapters is a PEFT adapter already. Did you mean --merge_lora true?");
    const bool is_described = !models_.mcore_model.empty() && !models_.needs_model_for_config;
    const std::string& described = is_described || models_.model.empty() ? models_.mcore_model : models_.model;
    return {"export", "--megatron-path", models_.adapter, "--hf-path", output_, "--hf-model", described};
  }

  Words merge() {
    Words command{"merge-lora", "--hf-model", base(), "--lora-checkpoint", models_.adapter, "--output"};
    if (to_hf_ || !models_.takes_images()) {
      append(command, {output_, "--output-format", to_hf_ ? "hf" : "megatron"});
      return command;
    }
    // Only an import stores a tower as ms-swift does.
    append(command, {plan_.scratch / "merged", "--overwrite"});
    plan_.steps.push_back(finished(std::move(command)));
    return import_of(plan_.scratch / "merged");
  }

  Json arguments(bool is_adapter) const {
    Json arguments = models_.saved;
    arguments.update(flags_.record());
    models_.add_to(arguments);
    arguments.update({{"output_dir", output_.string()}, {"tuner_type", is_adapter ? "lora" : "full"}});
    return arguments;
  }

  Flags& flags_;
  bool to_hf_;
  Models models_;
  bool merges_ = false;
  bool drops_mtp_ = false;
  Path output_;
  Plan plan_;
};

}  // namespace

Plan plan_export(Flags& flags) { return Export(flags).plan(); }

}  // namespace mbridge::app::swift

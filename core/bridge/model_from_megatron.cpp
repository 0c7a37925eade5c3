#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/carried_weights.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/model.hpp"
#include "core/bridge/mtp_form.hpp"
#include "core/bridge/paired_layers.hpp"
#include "core/bridge/rank_files.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/bridge/settings.hpp"
#include "core/bridge/tokenizer.hpp"

namespace mbridge {
namespace {

// With no config to go by, rows are cut only where they are known to be padding.
int64_t vocabulary_without_padding(int64_t rows, const SavedSettings& saved, std::optional<int64_t> tokens) {
  if (saved.real_vocabulary) return std::max(*saved.real_vocabulary, std::min(tokens.value_or(0), rows));
  if (tokens && saved.pads_to(*tokens, rows)) return *tokens;
  if (!tokens)
    log::info(
        "all {} vocabulary rows are kept, as nothing says how many are padding. A tokenizer.json or --set vocab_size=N "
        "does.",
        rows);
  return rows;
}

void require_only_padding_cut(const Model& model, int64_t rows, const SavedSettings& saved) {
  const int64_t kept = count_of(model.settings, "vocab_size");
  if (kept >= rows) return;
  const std::optional<int64_t> tokens = read_tokenizer(model.side_files).size;
  if (tokens > kept)
    fail("{} has vocab_size {}, but the tokenizer has {} tokens, so real rows would be cut. Correct the config.",
         model.origin, kept, *tokens);
  const bool claims_more = member(saved.values, "vocab_size").is_number() && saved.values["vocab_size"] > kept;
  if (saved.real_vocabulary ? *saved.real_vocabulary <= kept : !claims_more && saved.pads_to(kept, rows)) return;
  fail(
      "{} has vocab_size {}, but the run has {} rows that may be real. If the rest are padding, pass --set "
      "vocab_size={}.",
      model.origin, kept, saved.real_vocabulary.value_or(rows), kept);
}

// A null id stops transformers from assuming its family's usual one.
void add_token_ids(Json& config, const TokenizerFacts& tokenizer, bool has_tokenizer) {
  std::vector<std::string> unknown;
  for (const std::string key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    config[key] = member(tokenizer.token_ids, key);
    if (config[key].is_null()) unknown.push_back(key);
  }
  if (!unknown.empty())
    log::info("{} {}, so the config has null there", has_tokenizer ? "the tokenizer gives no" : "nothing gives",
              list_some(unknown));
}

void take_problem_type(const SavedSettings& saved, ModelConfig& config) {
  apply_head_record({{"problem_type", member(saved.values, "problem_type")}}, config.hf);
}

// A reference may be what a classifier's run began from: a language model, or a classifier that had another loss.
void take_own_head(Model& model, const SavedSettings& saved, const Path& config_folder, const Registry& registry) {
  const bool is_new = label_count(model.settings) == 0;
  if (is_new) {
    model.make_classifier(label_count(saved.values));
    take_padding_token(model, model.side_files);
  }
  take_problem_type(saved, model);
  const Path& own = model.checkpoint.hf_folder;
  if (own.empty() || own == config_folder) return;
  const Json record = head_record(ModelConfig::read(own / kConfigFile, registry));
  apply_head_record(is_new ? record : Json{{"problem_type", member(record, "problem_type")}}, model.hf);
}

void forget_mtp(Json& values) {
  values["mtp_num_layers"] = 0;
  for (const char* key : {"hybrid_layer_pattern", "hybrid_override_pattern"}) {
    if (member(values, key).is_string()) values[key] = split(values[key].get<std::string>(), '/').front();
  }
}

void settle_config(Model& model, const SavedSettings& saved, const ModelOptions& options, int64_t rows,
                   const FormChooser& choose, const Registry& registry) {
  const Path folder = options.reference ? options.reference->hf_folder : model.checkpoint.hf_folder;
  if (options.reference && folder.empty()) fail("the reference {} has no {}", options.reference->name, kConfigFile);
  const TokenizerFacts tokenizer =
      folder.empty() || !options.tokenizer.empty() ? read_tokenizer(model.side_files) : TokenizerFacts{};
  if (!options.tokenizer.empty() && tokenizer.size > rows) {
    fail("{} has {} tokens, but the model only {} rows. Is it another model's tokenizer?", options.tokenizer.string(),
         *tokenizer.size, rows);
  }

  ModelConfig& config = model;
  if (folder.empty()) {
    const int64_t vocabulary = saved.complete() ? vocabulary_without_padding(rows, saved, tokenizer.size) : rows;
    config = ModelConfig::infer(saved, vocabulary, options.model_type, registry);
    add_token_ids(config.hf, tokenizer, !model.side_files.empty());
    if (label_count(config.settings) > 0) take_problem_type(saved, config);
    return;
  }
  config = ModelConfig::read(folder / kConfigFile, registry, choose);
  if (!options.model_type.empty() && options.model_type != config.architecture->model_type) {
    fail("--model-type is {}, but {} is a {} config", options.model_type, config.origin,
         config.architecture->model_type);
  }
  if (options.drop_mtp) config.drop_mtp();
  if (label_count(saved.values) > 0) take_own_head(model, saved, folder, registry);
  if (const int64_t real = saved.real_vocabulary.value_or(rows);
      model.checkpoint.provenance.contains(kNewTokensKey) && count_of(config.settings, "vocab_size") < real)
    config.change_setting("vocab_size", real);
  config.require_agreement(saved);
  require_only_padding_cut(model, rows, saved);
  model.forget_quantisation();
}

}  // namespace

void bind_megatron(Model& model, const ModelOptions& options, const Registry& registry) {
  const Checkpoint& checkpoint = model.checkpoint;
  const Source& stored = *checkpoint.stored;
  require_plain_floats(stored);
  const std::optional<RankShards> shards =
      checkpoint.format == "mp_rank" ? std::optional(RankShards(stored, checkpoint.saved)) : std::nullopt;
  const std::optional<size_t> embedding = find_embedding(stored);
  const int64_t rows = shards ? shards->vocabulary_rows() : embedding ? stored.tensor(*embedding).shape[0] : 0;
  if (rows == 0)
    fail("{} has no {}. Is it an adapter, or not a language model?", checkpoint.folder.string(), kEmbedding);
  SavedSettings saved = checkpoint.saved;
  saved.apply(options.settings);
  if (options.drop_mtp) forget_mtp(saved.values);
  const bool paired = join_paired_layers(saved);
  model.hf_layout = HfLayout::from_provenance(checkpoint.provenance);
  if (truthy(member(saved.values, "mtp_num_layers"))) model.hf_layout.forms.try_emplace(kMtpForm, true);
  const bool reference_has_files = options.reference && !options.reference->is_megatron;
  const Source* files = reference_has_files ? options.reference->stored.get() : nullptr;
  const FormChooser choose = form_chooser(options, files, model.hf_layout.forms);
  warn_of_missing_tokens(saved, model.side_files);
  settle_config(model, saved, options, rows, choose, registry);
  if (const int64_t kept = count_of(model.settings, "vocab_size"); kept < rows)
    log::info("leaving out {} rows that pad the vocabulary of {}", rows - kept, kept);

  model.description = model.architecture->describe(model.settings, choose);

  const auto match = [&](const Description& held, TensorAudit& audit) {
    const Description renamed = paired ? with_paired_names(held) : Description();
    const Description& as_stored = paired ? renamed : held;
    return shards ? shards->match(as_stored, options.drop_mtp, audit)
                  : match_keys(stored, as_stored, count_of(model.settings, "num_layers"), audit);
  };
  const auto count_missing = [&](const Description& held) {
    TensorAudit trial(stored);
    match(held, trial);
    return trial.missing_names().size();
  };
  const std::optional<Description> computed = without_carried(model.description);
  const bool lacks_carried = computed && count_missing(*computed) < count_missing(model.description);
  const Description& held = lacks_carried ? *computed : model.description;

  TensorAudit audit(stored);
  const std::shared_ptr<Mapping> mapping = match(held, audit);
  mapping->tensors[kParameters] = held.parameters();
  bool mtp_at_fault = std::any_of(audit.missing_names().begin(), audit.missing_names().end(), is_mtp);
  for (size_t i = 0; i < stored.tensors().size(); ++i) {
    if (!is_mtp(stored.tensor(i).name)) continue;
    if (options.drop_mtp) audit.account_for(i);
    mtp_at_fault |= !options.drop_mtp && !truthy(model.settings["mtp_num_layers"]);
  }
  audit.conclude(checkpoint.folder.string(),
                 fmt::format("the {} model of {}", model.architecture->model_type, model.origin),
                 mtp_at_fault ? "--drop-mtp goes on without the MTP layers."
                              : "Is the config from another model, or is the checkpoint incomplete?");
  model.parameters = std::make_shared<MappedSource>(checkpoint.stored, mapping, kParameters);
  if (lacks_carried) model.parameters = with_carried_from_reference(model, model.parameters);
}

}  // namespace mbridge

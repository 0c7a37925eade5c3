#include "core/base/log.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/adapters/merged_source.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/reshaping.hpp"

namespace mbridge {
namespace {

// Training may have added tokens or changed the chat template.
void take_tokenizer(const Adapter& adapter, std::vector<SideFile>& side_files) {
  const std::vector<SideFile> files = adapter.tokenizer_files();
  if (files.empty()) return;
  const auto saved = [&](const std::string& name) {
    return std::any_of(files.begin(), files.end(), [&](const SideFile& file) { return file.name == name; });
  };
  // A template in a file of its own would win over one in the adapter's tokenizer_config.json.
  std::erase_if(side_files, [&](const SideFile& file) {
    return saved(file.name) || (file.name.starts_with("chat_template.") && saved("tokenizer_config.json"));
  });
  side_files.insert(side_files.end(), files.begin(), files.end());
  log::info("using the tokenizer that was saved with the adapter");
}

}  // namespace

bool stays_tied(const Adapter& adapter, int threads) {
  const size_t embedding = adapter.parameter_named(kEmbedding);
  const size_t head = adapter.parameter_named(kHead);
  if (!adapter.updates[embedding].empty() || !adapter.updates[head].empty()) return false;
  if (!adapter.replaced[embedding] || !adapter.replaced[head])
    return adapter.replaced[embedding] == adapter.replaced[head];
  const Source& saved = *adapter.replacements;
  return compare_pairs(saved, saved, {{embedding, head}}, {.threads = threads}).differences.empty();
}

Model merged_model(Model base, const std::shared_ptr<const Adapter>& adapter, const AdapterOptions& options) {
  if (adapter->base_is_tied && !stays_tied(*adapter, options.threads)) {
    log::info("the adapter makes the embedding and the head differ, so the merged model does not tie them");
    base = adapter->base;
  }
  base.parameters = std::make_shared<MergedSource>(adapter, base.description.parameters());
  if (options.model.tokenizer.empty()) take_tokenizer(*adapter, base.side_files);
  if (const Json& tokens = member(adapter->checkpoint.provenance, kNewTokensKey); !tokens.is_null())
    base.checkpoint.provenance[kNewTokensKey] = tokens;
  warn_of_missing_tokens(adapter->checkpoint.saved, base.side_files);
  return base;
}

void add_inputs(const Adapter& adapter, Output& output) {
  for (Path& path : protected_paths(adapter.checkpoint)) output.inputs.push_back(std::move(path));
}

}  // namespace mbridge

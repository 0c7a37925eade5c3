#include "core/bridge/adapters/fitting.hpp"

#include "core/base/log.hpp"
#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/adapters/peft_config.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/bridge/settings.hpp"
#include "core/bridge/tokenizer.hpp"

namespace mbridge {
namespace {

constexpr const char* kHeadKey = "head";

// Of a stored matrix, or 0.
int64_t rows_of(const Checkpoint& adapter, const std::string& name) {
  const std::optional<size_t> found = adapter.stored->find(name);
  return found && adapter.stored->tensor(*found).shape.rank() == 2 ? adapter.stored->tensor(*found).shape[0] : 0;
}

int64_t labels_of(const Checkpoint& adapter) {
  if (adapter.is_megatron) return label_count(adapter.saved.values);
  const PeftConfig config(adapter.folder);
  const bool classifies = config["task_type"] == "SEQ_CLS" || config.saves_in_full(module_of(kScoreTensor));
  return classifies ? rows_of(adapter, std::string(kPeftPrefix) + kScoreTensor) : 0;
}

// Megatron's tables may be padded, so their size alone does not say that there are more tokens.
int64_t vocabulary_of(const Checkpoint& adapter, const Model& base) {
  if (adapter.is_megatron && adapter.provenance.contains("vocab_size"))
    return count_of(adapter.provenance, "vocab_size");
  const Mapping& mapping = *base.description.mapping;
  for (const Piece& piece : mapping.pieces) {
    const std::string& name = mapping.tensors[kMegatron][piece.views[kMegatron].tensor].name;
    if (name != kEmbedding) continue;
    if (!adapter.is_megatron) {
      const std::string module =
          std::string(kPeftPrefix) + module_of(mapping.tensors[kHf][piece.views[kHf].tensor].name);
      return std::max(rows_of(adapter, module + ".weight"),
                      rows_of(adapter, module + std::string(kBaseLayer) + ".weight"));
    }
    if (truthy(member(adapter.saved.values, "new_special_tokens")))
      return rows_of(adapter,
                     full_name(base.description, module_of(name)) + std::string(kSwiftSavedModule) + ".weight");
  }
  return 0;
}

bool needs_head(const Model& base, const Checkpoint& adapter) {
  return labels_of(adapter) > 0 && label_count(base.settings) == 0;
}

std::vector<SideFile> tokenizer_of(const Model& base, const Checkpoint& adapter) {
  const std::vector<SideFile> own = tokenizer_files_of(adapter);
  return own.empty() ? base.side_files : own;
}

// Resizing to the tokenizer's length shrinks a model that has spare rows. No token may lose its row to that.
bool needs_rows(const Model& base, const Checkpoint& adapter) {
  const int64_t rows = vocabulary_of(adapter, base), own = count_of(base.settings, "vocab_size");
  if (rows == 0 || rows >= own) return rows > own;
  return read_tokenizer(tokenizer_of(base, adapter)).size.value_or(own) <= rows;
}

}  // namespace

Model fitted_base(Model base, const Checkpoint& adapter) {
  if (!is_adapter(adapter)) return base;
  const bool gets_head = needs_head(base, adapter);
  if (gets_head) {
    base = with_score_head(std::move(base), labels_of(adapter));
    take_padding_token(base, tokenizer_of(base, adapter));
  }
  if (needs_rows(base, adapter)) {
    const int64_t rows = vocabulary_of(adapter, base);
    log::info("the adapter resizes the vocabulary from {} to {} rows{}", count_of(base.settings, "vocab_size"), rows,
              tokenizer_files_of(adapter).empty() ? ", and has no tokenizer that would know any new tokens" : "");
    base = with_vocabulary(std::move(base), rows);
  }
  if (label_count(base.settings) > 0 && label_count(base.settings) == labels_of(adapter)) {
    apply_head_record({{"problem_type", member(adapter.saved.values, "problem_type")}}, base.hf);
    apply_head_record(member(adapter.provenance, kHeadKey), base.hf);
  }
  if (gets_head)
    log::info("the adapter makes its base a classifier, with num_labels {} and pad_token_id {}",
              label_count(base.settings), show(head_record(base)["pad_token_id"]));
  return base;
}

void require_fitted(const Model& base, const Checkpoint& adapter) {
  if (!needs_head(base, adapter) && !needs_rows(base, adapter)) return;
  fail("{} gives its base {}, and cannot be used here as it is. Merge it with merge-lora first.", adapter.name,
       needs_head(base, adapter) ? "a classifier's head" : "a resized vocabulary");
}

void require_filled(const Adapter& adapter) {
  for (const std::string& name : adapter.base.unfilled) {
    if (adapter.replaced[adapter.parameter_named(name)]) continue;
    fail("{} is for a base with another head or a resized vocabulary, and does not hold {} in full. Name its own base.",
         adapter.checkpoint.name, name);
  }
}

void record_fit(const Adapter& adapter, Json& provenance) {
  if (label_count(adapter.base.settings) > 0) provenance[kHeadKey] = head_record(adapter.base);
  for (size_t i = 0; i < adapter.replaced.size(); ++i) {
    if (adapter.replaced[i] && adapter.base.description.traits[i].has(MB_VOCABULARY))
      provenance["vocab_size"] = adapter.base.settings["vocab_size"];
  }
}

}  // namespace mbridge

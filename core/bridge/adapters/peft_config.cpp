#include "core/bridge/adapters/peft_config.hpp"

#include <cmath>
#include <regex>
#include <set>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/bridge/checkpoint.hpp"

namespace mbridge {
namespace {

constexpr int64_t kMaxRankOfFactors = 1 << 16;

// The fields that are honoured, and those that only matter to training. The last five are ms-swift's and PEFT's own
// bookkeeping.
// clang-format off
const std::set<std::string> kPlainFields{
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "modules_to_save",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "ensure_weight_tying", "init_lora_weights", "lora_dropout", "inference_mode", "eva_config", "qalora_group_size",
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision",
    "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "megatron_core", "runtime_config"};
// clang-format on

void require_plain_lora(const Json& config, const std::string& origin) {
  if (member(config, "peft_type") != "LORA")
    fail("{} has peft_type {}, and only \"LORA\" is W + s*B*A", origin, show(member(config, "peft_type")));
  const Json& init = member(config, "init_lora_weights");
  if (!init.is_null() && !init.is_boolean() && init != "gaussian" && init != "eva" && init != "orthogonal") {
    fail(
        "{} has init_lora_weights {}, so the adapter may belong to a base that was altered to suit it. Save it as "
        "plain "
        "LoRA first, with PEFT's path_initial_model_for_weight_conversion.",
        origin, show(init));
  }
  for (const auto& [key, value] : config.items()) {
    if (truthy(value) && !kPlainFields.contains(key))
      fail("{} sets {} to {}, which is not plain W + s*B*A. Merge this adapter with PEFT.", origin, key, show(value));
  }
  for (const char* key : {"use_rslora", "use_dora", "ensure_weight_tying"}) {
    if (const Json& flag = member(config, key); !flag.is_null() && !flag.is_boolean())
      fail("{} has {} {}, which should be true or false", origin, key, show(flag));
  }
}

double checked_number(const Json& value, const std::string& what, bool is_rank, const std::string& origin) {
  const bool fits = is_rank ? value.is_number_integer() && value > 0 && value <= kMaxRankOfFactors
                            : value.is_number() && std::isfinite(value.get<float>());
  if (!fits)
    fail("{} has {} {}, which should be a {}", origin, what, show(value), is_rank ? "positive integer" : "number");
  return value;
}

}  // namespace

// A value, and its exceptions for the names that regular expressions match. The first in the file wins.
class PeftConfig::Patterns {
 public:
  Patterns(const PeftConfig& config, const std::string& key, const std::string& exceptions_key, bool is_rank)
      : usual_(checked_number(config[key], key, is_rank, config.origin_)) {
    if (!truthy(config[exceptions_key])) return;
    const auto in_order = nlohmann::ordered_json::parse(config.text_, nullptr, /*allow_exceptions=*/false);
    if (!config[exceptions_key].is_object() || in_order.is_discarded())
      fail("{} has {} {}, which should map names to numbers", config.origin_, exceptions_key,
           show(config[exceptions_key]));
    for (const auto& item : in_order[exceptions_key].items()) {
      const std::string what = fmt::format("{}[\"{}\"]", exceptions_key, item.key());
      exceptions_.emplace_back(compiled(item.key(), what, config.origin_),
                               checked_number(config[exceptions_key][item.key()], what, is_rank, config.origin_));
    }
  }

  double of(const std::string& name) const {
    for (const auto& [pattern, value] : exceptions_) {
      if (std::regex_match(name, pattern)) return value;
    }
    return usual_;
  }

 private:
  static std::regex compiled(const std::string& pattern, const std::string& what, const std::string& origin) {
    try {
      // These anchors are Python's own, and would be taken for letters.
      if (pattern.size() < 4096 && pattern.find("\\A") == std::string::npos && pattern.find("\\Z") == std::string::npos)
        return std::regex("(.*\\.)?(" + pattern + ")");
    } catch (const std::regex_error& error) {
      fail("{} has {}, which cannot be read as a regular expression: {}", origin, what, error.what());
    }
    fail("{} has {}, which is too long or uses \\A or \\Z. Write ^ and $ for those.", origin, what);
  }

  double usual_;
  std::vector<std::pair<std::regex, double>> exceptions_;
};

PeftConfig::PeftConfig(const Path& folder)
    : origin_((folder / kPeftConfigFile).string()),
      text_(read_text(origin_)),
      json_(parse_json_object(text_, origin_)) {
  require_plain_lora(json_, origin_);
  ranks_ = std::make_unique<Patterns>(*this, "r", "rank_pattern", /*is_rank=*/true);
  alphas_ = std::make_unique<Patterns>(*this, "lora_alpha", "alpha_pattern", /*is_rank=*/false);
}

PeftConfig::~PeftConfig() = default;

Json PeftConfig::record() const {
  const PeftConfig& config = *this;
  Json record = {{"layout", kPeftFormat},
                 {"type", truthy(config["use_dora"]) ? "dora" : "lora"},
                 {"rank", config["r"]},
                 {"alpha", config["lora_alpha"]}};
  if (truthy(config["use_rslora"])) record["rslora"] = true;
  if (const Json& name = config["base_model_name_or_path"]; name.is_string() && truthy(name)) record["base"] = name;
  if (const Json& name = member(config["auto_mapping"], "base_model_class"); name.is_string())
    record["base_class"] = name;
  return record;
}

int64_t PeftConfig::rank(const std::string& name) const { return std::llround(ranks_->of(name)); }

double PeftConfig::scale(const std::string& name) const {
  const double rank = ranks_->of(name);
  return alphas_->of(name) / (truthy((*this)["use_rslora"]) ? std::sqrt(rank) : rank);
}

bool PeftConfig::lists(const char* key, const std::string& name) const {
  const Json& tails = (*this)[key];
  return tails.is_array() && std::any_of(tails.begin(), tails.end(), [&](const Json& tail) {
           return tail.is_string() && (tail == name || name.ends_with("." + tail.get<std::string>()));
         });
}

bool PeftConfig::surely_targets(const std::string& module) const {
  const PeftConfig& config = *this;
  const bool narrowed = config["layers_to_transform"].is_number() || truthy(config["layers_to_transform"]) ||
                        truthy(config["exclude_modules"]);
  return !narrowed && lists("target_modules", module);
}

std::optional<bool> PeftConfig::swaps_expert_factors() const {
  const Json& version = (*this)["peft_version"];
  if (version.is_null()) return true;  // PEFT has recorded it since 0.18
  const std::vector<std::string> parts = split(version.is_string() ? version.get<std::string>() : "", '.');
  if (parts.size() < 3 || !parse_integer(parts[0]) || !parse_integer(parts[1])) return std::nullopt;
  const std::pair release(*parse_integer(parts[0]), *parse_integer(parts[1]));
  // The change came during the development of 0.18.2.
  if (release == std::pair<int64_t, int64_t>(0, 18) && parts[2] == "2") return std::nullopt;
  return release < std::pair<int64_t, int64_t>(0, 19);
}

}  // namespace mbridge

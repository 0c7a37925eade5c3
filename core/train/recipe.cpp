#include "core/train/recipe.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <regex>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/io/file.hpp"
#include "core/train/recipe_values.hpp"

namespace mbridge::train {
namespace {

struct Setting {
  YAML::Node value;    // null asks for the default
  std::string origin;  // for messages
};
using Settings = std::map<std::string, Setting>;

constexpr uint64_t kLargestRecipe = 16 << 20;

// Two ways to say one thing. Either one on the command line replaces the other in the file.
constexpr std::array<std::array<const char*, 2>, 3> kAlternatives{
    {{"train.train_iters", "train.epochs"},
     {"scheduler.lr_warmup_iters", "scheduler.lr_warmup_fraction"},
     {"dataset.validation_path", "dataset.validation_split"}}};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j)
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1] ? 1 : 0)}));
  }
  return row.back();
}

// The right name in the wrong section is as near as a slip of one letter.
const Key& nearest(const std::vector<Key>& keys, std::string_view name) {
  const auto leaf = [](std::string_view dotted) { return dotted.substr(dotted.rfind('.') + 1); };
  return *std::ranges::min_element(keys, {}, [&](const Key& key) {
    const size_t whole = edit_distance(name, key.name);
    return std::pair(std::min(whole, edit_distance(leaf(name), leaf(key.name)) + 1), whole);
  });
}

class SettingsReader {
 public:
  explicit SettingsReader(const std::vector<Key>& keys) : keys_(keys) {}

  Settings from_file(const std::string& file) const {
    // yaml-cpp does not take a lone carriage return for the end of a line, so a comment would run to the file's end.
    const std::string text = std::regex_replace(read_text(file, kLargestRecipe), std::regex("\r\n?"), "\n");
    Settings settings;
    try {
      const std::vector<YAML::Node> documents = YAML::LoadAll(text);
      const auto is_empty = [](const YAML::Node& document) { return document.IsNull(); };
      if (documents.size() - std::ranges::count_if(documents, is_empty) > 1)
        refuse("{} holds several YAML documents, but a recipe is one", file);
      for (const YAML::Node& document : documents) {
        if (!document.IsMap() && !is_empty(document)) refuse("{} should hold `key: value` lines", file);
        add_section(settings, "", document, file);
      }
    } catch (const YAML::Exception& error) {
      refuse("{}, line {}: this is not valid YAML: {}{}", file, error.mark.line + 1, error.msg,
             text.find("\n\t") == std::string::npos ? "" : ". Indent with spaces, not tabs.");
    }
    return settings;
  }

  void add_override(Settings& settings, const std::string& word) const {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) refuse("{} is not key=value. Only the first word may be a recipe file.", word);
    const size_t start = word.find_first_not_of('+');  // Hydra's mark for a key that the file lacks
    const std::string text = word.substr(equals + 1);
    add(settings, word.substr(start, equals - start),
        {text == "null" ? YAML::Node(YAML::NodeType::Null) : YAML::Node(text), "the command line"});
  }

 private:
  bool is_section(const std::string& name) const {
    return std::ranges::any_of(keys_, [&](const Key& key) { return key.name.starts_with(name + "."); });
  }

  void add_section(Settings& settings, const std::string& prefix, const YAML::Node& map,
                   const std::string& file) const {
    for (const auto& entry : map) {
      const std::string name = prefix + std::string(trim(entry.first.Scalar()));
      const std::string origin = fmt::format("{}, line {}", file, entry.first.Mark().line + 1);
      const bool is_key = std::ranges::count(keys_, name, &Key::name) > 0;
      // A misspelt section is entered too, so that the suggestion is a whole key.
      const bool holds_keys = entry.second.IsMap() && !is_key && prefix.empty() && entry.second.size() > 0;
      if (holds_keys) {
        add_section(settings, name + ".", entry.second, file);
      } else {
        add(settings, name, {entry.second.IsMap() && is_section(name) ? YAML::Node() : entry.second, origin});
      }
    }
  }

  void add(Settings& settings, const std::string& name, const Setting& setting) const {
    if (is_section(name)) {
      if (!setting.value.IsNull())
        refuse("{}: {} is a section, with keys such as {}", setting.origin, name, nearest(keys_, name + ".type").name);
    } else if (std::ranges::count(keys_, name, &Key::name) == 0) {
      refuse("{}: there is no key {}. Did you mean {}?", setting.origin, name, nearest(keys_, name).name);
    }
    if (!settings.emplace(name, setting).second) refuse("{}: {} is given twice", setting.origin, name);
  }

  const std::vector<Key>& keys_;
};

bool gives(const Settings& settings, const std::string& name) {
  return settings.contains(name) && !settings.at(name).value.IsNull();
}

Settings read_settings(const std::vector<std::string>& words, const std::vector<Key>& keys) {
  std::error_code ignored;
  const bool has_file =
      !words.empty() && (words[0].find('=') == std::string::npos || std::filesystem::exists(words[0], ignored));
  const SettingsReader reader(keys);
  Settings file = has_file ? reader.from_file(words[0]) : Settings();
  Settings settings;
  for (size_t i = has_file ? 1 : 0; i < words.size(); ++i) reader.add_override(settings, words[i]);

  for (const auto& [one, other] : kAlternatives) {
    if (gives(settings, one)) file.erase(other);
    if (gives(settings, other)) file.erase(one);
  }
  // `peft=null` sets aside the file's whole section.
  std::erase_if(file,
                [&](const auto& entry) { return settings.contains(entry.first.substr(0, entry.first.find('.'))); });
  settings.merge(file);
  return settings;
}

std::string shown(const YAML::Node& value) {
  if (value.IsScalar()) return '"' + value.Scalar() + '"';
  YAML::Emitter line;
  line.SetSeqFormat(YAML::Flow);
  line.SetMapFormat(YAML::Flow);
  line << value;
  return line.c_str();
}

void check_sections(const Recipe& recipe, const Settings& settings) {
  for (const auto& [key, setting] : settings) {
    if (!gives(settings, key) || takes_part(recipe, key)) continue;
    if (key.starts_with("sync."))
      refuse("{} is given ({}) without sync.server. Add that, or sync=null.", key, setting.origin);
    refuse("{} is given ({}), but algorithm is {}", key, setting.origin, recipe.algorithm);
  }
  if (recipe.algorithm != "sft" && gives(settings, "dataset.packing") && recipe.dataset.packing)
    refuse("dataset.packing cannot go with algorithm={}. A micro-batch has no padding anyway.", recipe.algorithm);
  if (recipe.dataset.min_pixels.value_or(0) > recipe.dataset.max_pixels.value_or(INT64_MAX))
    refuse("dataset.min_pixels is above dataset.max_pixels");
  if (recipe.algorithm == "gkd" && recipe.gkd.teacher_model.empty()) refuse("algorithm=gkd needs gkd.teacher_model");
  if (recipe.algorithm != "grpo") return;
  const Recipe::Grpo& keys = recipe.grpo;
  if (keys.reward_funcs.empty()) refuse("algorithm=grpo needs grpo.reward_funcs, as FILE.py:NAME");
  if (keys.beta == 0 && !(keys.reference_model + keys.reference_adapter).empty())
    refuse("a reference is given, but grpo.beta is 0, so it would have no effect");
  if (recipe.train.global_batch_size % keys.num_generations != 0) {
    refuse("train.global_batch_size {} counts completions, and is not a multiple of grpo.num_generations {}",
           recipe.train.global_batch_size, keys.num_generations);
  }
}

void check_together(const Recipe& recipe, const Settings& settings) {
  const auto exclude = [&](const char* one, const char* other, std::string_view advice) {
    if (gives(settings, one) && gives(settings, other))
      refuse("{} ({}) cannot go with {} ({}). {}", one, settings.at(one).origin, other, settings.at(other).origin,
             advice);
  };
  for (const auto& [one, other] : kAlternatives) exclude(one, other, "Give one of them.");
  exclude("model.config", "checkpoint.pretrained_checkpoint",
          "The first starts from random weights, the second from trained ones: set one of them to null.");
  for (const char* key : {"peft.type", "peft.adapter"})
    exclude("model.config", key, "An adapter needs trained weights, from checkpoint.pretrained_checkpoint.");
  for (const char* key : {"peft.type", "peft.dim", "peft.alpha", "peft.target_modules"})
    exclude("peft.adapter", key, "An adapter keeps the structure that it has; peft=null sets aside the file's.");
  for (const char* key : {"peft.dim", "peft.alpha", "peft.target_modules", "peft.dropout"}) {
    if (gives(settings, key) && !recipe.trains_adapter())
      refuse("{} is given without peft.type. Add peft.type=lora, or peft=null to train the whole model.", key);
  }

  if (recipe.model.config.empty() && recipe.checkpoint.pretrained_checkpoint.empty() &&
      recipe.checkpoint.load.empty()) {
    refuse(
        "the recipe names no model. Give checkpoint.pretrained_checkpoint to fine-tune, checkpoint.load to resume, or "
        "model.config to pretrain from random weights.");
  }
  if (recipe.train.global_batch_size % recipe.train.micro_batch_size != 0) {
    refuse("train.global_batch_size {} is not a multiple of train.micro_batch_size {}", recipe.train.global_batch_size,
           recipe.train.micro_batch_size);
  }
  for (const auto& [key, rate] : {std::pair("optimizer.min_lr", recipe.optimizer.min_lr),
                                  std::pair("scheduler.lr_warmup_init", recipe.scheduler.lr_warmup_init)}) {
    if (rate > recipe.learning_rate()) refuse("{} {} is above optimizer.lr {}", key, rate, recipe.learning_rate());
  }
}

}  // namespace

Recipe read_recipe(const std::vector<std::string>& words) {
  Recipe recipe;
  const std::vector<Key> keys = keys_of(recipe);
  const Settings settings = read_settings(words, keys);
  for (const Key& key : keys) {
    if (!gives(settings, key.name)) continue;
    const auto& [value, origin] = settings.at(key.name);
    if (!assign(key, value)) refuse("{}: {} is {}, but takes {}", origin, key.name, shown(value), expectation(key));
  }
  check_sections(recipe, settings);
  check_together(recipe, settings);
  recipe.dataset.packing &= recipe.algorithm == "sft";
  return recipe;
}

}  // namespace mbridge::train

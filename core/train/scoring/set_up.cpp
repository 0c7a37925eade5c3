#include "core/train/scoring/set_up.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/train/data/scored_rows.hpp"

namespace mbridge::train {
namespace {

using Kind = Scoring::Kind;

// transformers' names, by kind.
constexpr std::array<std::string_view, 3> kProblems{"single_label_classification", "multi_label_classification",
                                                    "regression"};

std::optional<Kind> stated_kind(const Model& model, const Recipe& recipe) {
  const std::string& asked = recipe.model.problem_type;
  const Json stated = asked.empty() ? member(model.hf, "problem_type") : Json(asked);
  if (stated.is_null()) return std::nullopt;
  const auto* found = std::ranges::find(kProblems, stated.is_string() ? stated.get<std::string>() : "");
  if (found == kProblems.end()) fail("{} has the unknown problem_type {}", model.origin, show(stated));
  return static_cast<Kind>(found - kProblems.begin());
}

Kind kind_of_run(const Model& model, const Recipe& recipe, int64_t labels) {
  const Kind found = kind_of_rows(recipe.dataset, labels == 1 ? Kind::regression : Kind::single_label);
  if (found == Kind::pairs) {
    if (labels != 1) fail("chosen and rejected texts train a reward model, which has 1 label and not {}", labels);
    if (!recipe.model.problem_type.empty())
      throw UsageError("model.problem_type is for rows with a label, and the data are chosen and rejected texts");
    return found;
  }
  const Kind kind = stated_kind(model, recipe).value_or(found);
  if (kind == Kind::single_label && labels == 1)
    throw UsageError("single_label_classification needs at least 2 labels, and the model has 1");
  return kind;
}

}  // namespace

bool add_score_head(Model& model, const Recipe& recipe, const Path& tokenizer, bool is_resumed) {
  const int64_t own = label_count(model.settings), asked = recipe.model.num_labels.value_or(own);
  if (asked == own) return false;
  if (own > 0 || is_resumed) {
    throw UsageError(fmt::format("model.num_labels is {}, but {} has {}", asked,
                                 is_resumed ? "the run that is resumed" : "the model's own head", own));
  }
  log::warning("{} has no classifier's head, so {} starts from random weights, with {} label{}", model.checkpoint.name,
               kScoreTensor, asked, asked == 1 ? "" : "s");
  model = with_score_head(std::move(model), asked);
  take_padding_token(model,
                     tokenizer.empty() ? std::vector<SideFile>() : find_side_files(tokenizer, is_tokenizer_file));
  return true;
}

std::optional<Scoring> settle_scoring(Model& model, const Recipe& recipe) {
  const int64_t labels = label_count(model.settings);
  if (labels == 0 && !recipe.model.problem_type.empty())
    throw UsageError("model.problem_type needs a classifier. Give the model a head with model.num_labels.");
  if (labels == 0) return std::nullopt;
  Scoring scoring{kind_of_run(model, recipe, labels), labels, padding_token(model)};
  for (const auto& [index, name] : member(model.hf, "id2label").items()) {
    if (const auto number = parse_integer(index); number && name.is_string()) scoring.names[name] = *number;
  }
  for (const auto& [name, index] : member(model.hf, "label2id").items()) {
    if (index.is_number_integer()) scoring.names[name] = index;
  }
  const std::string_view problem =
      scoring.kind == Kind::pairs ? "a reward model" : kProblems.at(static_cast<size_t>(scoring.kind));
  if (scoring.kind != Kind::pairs) model.hf["problem_type"] = problem;
  log::info("training {}, on the last token of each text{}", problem,
            scoring.padding ? fmt::format(" that is not the pad_token_id {}", *scoring.padding) : "");
  return scoring;
}

}  // namespace mbridge::train

#include "core/train/data/scored_rows.hpp"

#include <algorithm>
#include <cmath>

#include "core/base/error.hpp"
#include "core/train/data/id_rows.hpp"
#include "core/train/data/row_reader.hpp"

namespace mbridge::train {
namespace {

using Kind = Scoring::Kind;

Json parse_row(std::string_view json) {
  if (json.find('\0') != std::string_view::npos) fail("the row holds a zero byte. Is the file damaged?");
  return parse_json_object(json, "the row");
}

const Json& first_of(const Json& row, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return !member(row, key).is_null(); });
  return member(row, found == keys.end() ? *keys.begin() : *found);
}

const Json& label_of(const Json& row) { return first_of(row, {"label", "labels"}); }

bool is_pair(const Json& row) {
  return !first_of(row, {"chosen", "rejected", "rejected_response", "rejected_messages", "chosen_ids", "rejected_ids",
                         "chosen_input_ids", "rejected_input_ids"})
              .is_null();
}

// Of the columns whose names start with `prefix`, such as "chosen_".
const Json& ids_of(const Json& row, const std::string& prefix) {
  return prefix.empty() ? member(row, "input_ids")
                        : first_of(row, {(prefix + "ids").c_str(), (prefix + "input_ids").c_str()});
}

void append_ids(const Json& row, const std::string& prefix, TokenRow& tokens) {
  const Json &ids = ids_of(row, prefix), &mask = member(row, prefix + "attention_mask");
  if (!ids.is_array())
    fail("{}ids should be a list of token ids, but is {}", prefix.empty() ? "input_" : prefix, show(ids));
  const TokenRow part = read_id_row(Json{{"input_ids", ids}, {"attention_mask", mask}}.dump()).value();
  if (part.words.empty() && prefix != "prompt_") fail("{}ids has no tokens", prefix.empty() ? "input_" : prefix);
  for (const uint32_t word : part.words) tokens.words.push_back(word | kNoLoss);
}

void append_text(const Json& row, const std::string& prefix, TokenRow& tokens) {
  if (!prefix.empty() && !ids_of(row, "prompt_").is_null()) append_ids(row, "prompt_", tokens);
  append_ids(row, prefix, tokens);
  tokens.words.back() &= ~kNoLoss;
}

// Not a number if it is none, or too large for float32.
double number_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  return value.is_number() && std::isfinite(value.get<float>()) ? value.get<double>() : NAN;
}

float index_of(const Json& label, const Scoring& scoring) {
  const auto named = label.is_string() ? scoring.names.find(label) : scoring.names.end();
  const double index = named != scoring.names.end() ? static_cast<double>(named->second) : number_of(label);
  if (!(index >= 0 && index < static_cast<double>(scoring.labels)) || index != std::floor(index)) {
    fail("the label is {}, and should be a whole number from 0 to {}, or a name in the config's id2label", show(label),
         scoring.labels - 1);
  }
  return static_cast<float>(index);
}

void read_values(const Json& label, const Scoring& scoring, std::span<float> targets) {
  const Json values = label.is_array() ? label : Json::array({label});
  const bool are_shares = scoring.kind == Kind::multi_label;
  const auto fits = [&](const Json& value) {
    const double number = number_of(value);
    return are_shares ? number >= 0 && number <= 1 : std::isfinite(number);
  };
  if (values.size() != targets.size() || !std::all_of(values.begin(), values.end(), fits)) {
    fail("the label is {}, and for {} should be {}{}", show(label),
         are_shares ? "multi-label classification" : "regression",
         scoring.labels == 1 ? "a finite number" : fmt::format("a list of {} finite numbers", scoring.labels),
         are_shares ? " from 0 to 1" : "");
  }
  std::transform(values.begin(), values.end(), targets.begin(),
                 [](const Json& value) { return static_cast<float>(number_of(value)); });
}

}  // namespace

Kind kind_of_rows(const Recipe::Dataset& dataset, Kind fallback) {
  if (dataset.path.empty()) return fallback;
  const Path file = data_files(dataset.path[0].path).front();
  require_json_rows(file, "a classifier's data");
  RowReader reader(file);
  const std::vector<RawRow> rows = reader.next(1);
  try {
    const Json row = rows.empty() ? Json() : parse_row(rows[0].json);
    if (is_pair(row)) return Kind::pairs;
    return fallback == Kind::single_label && label_of(row).is_array() ? Kind::multi_label : fallback;
  } catch (const Error& error) {
    fail("{}, line {}: {}", file.string(), rows[0].line, error.what());
  }
}

std::optional<TokenRow> read_scored_ids(std::string_view json) {
  const Json row = parse_row(json);
  TokenRow tokens;
  if (!ids_of(row, "chosen_").is_null() || !ids_of(row, "rejected_").is_null()) {
    append_text(row, "chosen_", tokens);
    append_text(row, "rejected_", tokens);
  } else if (!is_pair(row) && !ids_of(row, "").is_null()) {
    append_text(row, "", tokens);
  }
  return tokens.words.empty() ? std::nullopt : std::optional(std::move(tokens));
}

void read_targets(std::string_view json, const Scoring& scoring, std::span<float> targets) {
  const Json row = parse_row(json);
  for (const char* key : {"images", "image", "videos", "audios"}) {
    if (truthy(member(row, key))) fail("the row has {}, and a classifier is trained only on text", key);
  }
  if (is_pair(row) != (scoring.kind == Kind::pairs)) {
    fail("the row is {}a pair of a chosen and a rejected text, unlike the first row of the data",
         is_pair(row) ? "" : "not ");
  }
  if (scoring.kind == Kind::pairs) {
    const Json& margin = member(row, "margin");
    targets[0] = margin.is_null() ? 0 : static_cast<float>(number_of(margin));
    if (std::isnan(targets[0])) fail("the margin is {}, and should be a finite number", show(margin));
  } else if (label_of(row).is_null()) {
    fail("the row has no label");
  } else if (scoring.kind == Kind::single_label) {
    targets[0] = index_of(label_of(row), scoring);
  } else {
    read_values(label_of(row), scoring, targets);
  }
}

}  // namespace mbridge::train

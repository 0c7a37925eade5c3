#include "core/train/data/id_rows.hpp"

#include <algorithm>
#include <charconv>
#include <map>

#include "core/base/error.hpp"

namespace mbridge::train {
namespace {

constexpr int64_t kIgnored = -100;

// Loss masks as TRL names them: not shifted, 1 for loss.
constexpr std::array kMasks{"completion_mask", "assistant_masks"};
constexpr std::array kTextKeys{"messages", "conversations", "instruction", "prompt", "text"};

using Columns = std::map<std::string, std::vector<int64_t>, std::less<>>;

// Most tokenised rows are only lists of integers, which this reads several times faster than the JSON library does.
// It gives up on anything else.
class ColumnScanner {
 public:
  explicit ColumnScanner(std::string_view json) : at_(json.data()), end_(at_ + json.size()) {}

  std::optional<Columns> scan() {
    Columns columns;
    if (!take('{')) return std::nullopt;
    do {
      if (!take('"')) return std::nullopt;
      const char* const name = at_;
      at_ = std::find_if_not(at_, end_, [](char c) { return c == '_' || (c >= 'a' && c <= 'z'); });
      const auto [column, is_new] = columns.try_emplace(std::string(name, at_));
      if (!is_new || at_ == end_ || *at_++ != '"' || !take(':') || !take_list(column->second)) return std::nullopt;
    } while (take(','));
    if (!take('}') || skip_blanks() || !columns.contains("input_ids")) return std::nullopt;
    return columns;
  }

 private:
  // Whether anything is left.
  bool skip_blanks() {
    while (at_ != end_ && (*at_ == ' ' || *at_ == '\r')) ++at_;
    return at_ != end_;
  }

  bool take(char expected) {
    if (!skip_blanks() || *at_ != expected) return false;
    ++at_;
    return true;
  }

  bool take_list(std::vector<int64_t>& values) {
    if (!take('[')) return false;
    do {
      skip_blanks();
      int32_t value = 0;
      const auto [next, error] = std::from_chars(at_, end_, value);
      if (error != std::errc() || (*at_ == '0' && next != at_ + 1)) return false;
      values.push_back(value);
      at_ = next;
    } while (take(','));
    return take(']');
  }

  const char* at_;
  const char* end_;
};

Columns columns_of(const Json& row) {
  Columns columns;
  for (const char* name : {"input_ids", "labels", "attention_mask", "loss_mask", kMasks[0], kMasks[1]}) {
    const Json& list = member(row, name);
    if (list.is_null()) continue;
    if (!list.is_array()) fail("{} should be a list of whole numbers, but is {}", name, show(list));
    std::vector<int64_t>& column = columns[name];
    for (const Json& item : list) {
      const bool is_flag = item.is_boolean() && std::string_view(name).find("mask") != std::string_view::npos;
      const double value = item.is_number() ? item.get<double>() : is_flag && item.get<bool>() ? 1 : 0;
      if (!(item.is_number() || is_flag) || value != std::floor(value) || std::abs(value) >= kNoLoss)
        fail("{} holds {}, which is not a whole number of 32 bits", name, show(item));
      column.push_back(static_cast<int64_t>(value));
    }
  }
  return columns;
}

TokenRow tokens_of(const Columns& columns) {
  const std::vector<int64_t>& ids = columns.at("input_ids");
  const auto beside_ids = [&](const char* name) -> const int64_t* {
    const auto found = columns.find(name);
    if (found == columns.end()) return nullptr;
    if (found->second.size() != ids.size())
      fail("{} has {} entries, but input_ids has {}", name, found->second.size(), ids.size());
    return found->second.data();
  };
  const int64_t* const labels = beside_ids("labels");
  const int64_t* const attended = beside_ids("attention_mask");
  const std::array masks{beside_ids(kMasks[0]), beside_ids(kMasks[1])};
  if (columns.contains("loss_mask"))
    fail("some programs shift loss_mask and some do not. Give labels in its place: not shifted, -100 for no loss.");

  TokenRow row;
  std::vector<uint32_t> label_words;
  row.words.reserve(ids.size());
  label_words.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (attended != nullptr && attended[i] != 1) {
      if (attended[i] != 0) fail("attention_mask holds {}, but should hold only 0 and 1", attended[i]);
      continue;  // padding
    }
    int64_t label = labels != nullptr ? labels[i] : ids[i];
    if (ids[i] < 0) fail("input_ids holds the negative token id {}", ids[i]);
    if (label < 0 && label != kIgnored) fail("labels holds {}, which is neither a token id nor -100", label);
    for (const int64_t* mask : masks) label = mask != nullptr && mask[i] == 0 ? kIgnored : label;
    if (label != kIgnored && label != ids[i]) row.kind = TokenRow::Kind::relabelled;
    row.words.push_back(ids[i] | (label == kIgnored ? kNoLoss : 0));
    label_words.push_back(label == kIgnored ? kNoLoss : label);
  }
  if (row.kind == TokenRow::Kind::relabelled) row.words.insert(row.words.end(), label_words.begin(), label_words.end());
  return row;
}

}  // namespace

std::optional<TokenRow> read_id_row(std::string_view json) {
  if (const auto columns = ColumnScanner(json).scan()) return tokens_of(*columns);
  // The JSON library would take it for the end of the text.
  if (json.find('\0') != std::string_view::npos) fail("the row holds a zero byte. Is the file damaged?");
  const Json row = parse_json_object(json, "the row");
  const auto has = [&](const char* key) { return !member(row, key).is_null(); };
  if (has("input_ids")) {
    for (const char* key : {"images", "image", "pixel_values", "videos", "audios"}) {
      if (truthy(member(row, key))) fail("the row has {}, which cannot go with input_ids", key);
    }
    return tokens_of(columns_of(row));
  }
  if (std::ranges::none_of(kTextKeys, has)) {
    fail("a row should be an object with text, messages, input_ids, conversations, instruction or prompt, but is {}",
         show(row));
  }
  return std::nullopt;
}

}  // namespace mbridge::train

#include "core/bridge/tokenizer.hpp"

#include <map>

#include "core/base/error.hpp"

namespace mbridge {
namespace {

// Finds the highest id, and the ids of a few tokens, without holding a vocabulary of hundreds of thousands.
class VocabularyScan final : public nlohmann::json_sax<Json> {
 public:
  std::map<std::string, std::optional<int64_t>> wanted;
  int64_t size = 0;

  void scan(const Path& file, std::vector<std::string> place) {
    origin_ = file.string();
    keys_ = std::move(place);
    Json::sax_parse(read_text(file), this);
  }

  void note(const std::string& token, int64_t id) {
    size = std::max(size, id + 1);
    if (const auto found = wanted.find(token); found != wanted.end()) found->second = id;
  }

  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return close(); }
  bool end_object() override {
    if (in_added_token()) note(content_, id_);
    return close();
  }
  bool key(std::string& text) override {
    keys_.back() = text;
    return true;
  }
  bool string(std::string& text) override {
    if (in_added_token() && keys_.back() == "content") content_ = text;
    if (in_vocabulary() && keys_.size() == 4) note(text, listed_++);  // a unigram model lists [token, score]
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    const auto id = static_cast<int64_t>(std::min<uint64_t>(value, INT32_MAX));
    if (in_added_token() && keys_.back() == "id") id_ = id;
    if (in_vocabulary() && keys_.size() == 3) note(keys_.back(), id);
    return true;
  }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("{} is not valid JSON at byte {}", origin_, position);
  }

 private:
  bool in_added_token() const { return keys_.size() == 3 && keys_[0] == "added_tokens"; }
  bool in_vocabulary() const { return keys_.size() >= 3 && keys_[0] == "model" && keys_[1] == "vocab"; }

  bool open() {
    if (keys_.size() > kMaxNesting) fail("{} is nested past the limit of {} levels", origin_, kMaxNesting);
    keys_.emplace_back();
    return true;
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  std::string origin_;
  std::vector<std::string> keys_;
  std::string content_;
  int64_t id_ = 0;
  int64_t listed_ = 0;
};

}  // namespace

TokenizerFacts read_tokenizer(const std::vector<SideFile>& files, const std::vector<std::string>& sought) {
  const auto path_of = [&](const std::string& name) {
    const auto found =
        std::find_if(files.begin(), files.end(), [&](const SideFile& file) { return file.name == name; });
    return found == files.end() ? Path() : found->copied_from;
  };
  Json config = Json::object();
  for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) {
    if (const Path path = path_of(name); !path.empty())
      config.update(parse_json_object(read_text(path), path.string()));
  }

  VocabularyScan scan;
  for (const std::string& token : sought) scan.wanted[token];
  std::map<std::string, std::string> special;
  for (const std::string role : {"bos_token", "eos_token", "pad_token"}) {
    const Json& token = member(config, role).is_object() ? member(config[role], "content") : member(config, role);
    if (token.is_string()) scan.wanted[special[role + "_id"] = token];
  }
  TokenizerFacts facts;
  if (!path_of("tokenizer.json").empty()) {
    scan.scan(path_of("tokenizer.json"), {});
  } else if (!path_of("vocab.json").empty()) {
    scan.scan(path_of("vocab.json"), {"model", "vocab"});
  }
  const bool has_vocabulary = scan.size > 0;
  for (const auto& [id, token] : member(config, "added_tokens_decoder").items()) {
    const Json number = Json::parse(id, nullptr, /*allow_exceptions=*/false);
    if (number.is_number_unsigned() && number < INT32_MAX && member(token, "content").is_string())
      scan.note(token["content"], number);
  }
  if (has_vocabulary) facts.size = scan.size;
  for (const auto& [key, token] : special) {
    if (scan.wanted[token]) facts.token_ids[key] = *scan.wanted[token];
  }
  for (const std::string& token : sought) {
    if (!scan.wanted[token]) facts.missing.push_back(token);
  }
  return facts;
}

}  // namespace mbridge

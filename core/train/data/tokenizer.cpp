#include "core/train/data/tokenizer.hpp"

namespace mbridge::train {

Json Tokenizer::fact(const char* name) { return process_.ask({{"do", "describe"}}).head.at(name); }

bool Tokenizer::has_chat_template() { return fact("has_chat_template"); }

std::optional<int32_t> Tokenizer::end_of_text() {
  const Json id = fact("end_of_text");
  return id.is_null() ? std::nullopt : std::optional(id.get<int32_t>());
}

std::vector<int32_t> Tokenizer::stop_tokens() { return fact("stop_tokens"); }

std::vector<std::string> Tokenizer::vocabulary() { return process_.ask({{"do", "vocabulary"}}).head.at("tokens"); }

std::vector<int32_t> Tokenizer::encode(const std::string& text) {
  return process_.ask({{"do", "encode"}}, text).head.at("ids");
}

std::vector<int32_t> Tokenizer::encode_chat(const Json& messages) {
  return process_.ask({{"do", "encode_chat"}, {"messages", messages}}).head.at("ids");
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special) {
  return process_.ask({{"do", "decode"}, {"ids", ids}, {"skip_special", skip_special}}).payload;
}

}  // namespace mbridge::train

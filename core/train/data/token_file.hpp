#pragma once

#include "core/train/data/corpus.hpp"
#include "core/train/data/files.hpp"

// The format of the token cache: every row's words, then an entry for each row, then a footer.
namespace mbridge::train {

constexpr int kTokenFileVersion = 1;

// A word is a token id, with this bit set if the token carries no loss.
constexpr uint32_t kNoLoss = 1U << 31;

struct TokenRow {
  enum class Kind : uint32_t {
    masked,
    plain_text,
    relabelled,  // the labels differ from the ids, and follow them as a second run of words
  };

  Kind kind = Kind::masked;
  std::vector<uint32_t> words;
};

class TokenFileWriter {
 public:
  explicit TokenFileWriter(const Path& folder) : file_(folder), entries_(folder) {}

  void add(const TokenRow& row, int64_t line);
  void commit(const Path& destination, int threads);

 private:
  void flush();

  PendingFile file_;
  PendingFile entries_;
  std::string unwritten_words_;
  std::string unwritten_entries_;
  uint64_t highest_id_ = 0;
  uint32_t shapes_ = 0;
};

// `source` names the file of rows in messages.
std::shared_ptr<const Corpus> open_token_file(const Path& path, const std::string& source, const Opening& opening);

}  // namespace mbridge::train

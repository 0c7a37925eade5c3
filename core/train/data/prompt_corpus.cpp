#include "core/base/error.hpp"
#include "core/train/data/corpus.hpp"
#include "core/train/data/row_reader.hpp"

namespace mbridge::train {
namespace {

class PromptCorpus final : public Corpus {
 public:
  PromptCorpus(const Path& file, Opening& opening)
      : tokens_(open_json_corpus(file, opening)), reader_(file), rows_(reader_.next(reader_.size())) {
    if (std::ssize(rows_) != tokens_->size()) fail("{} changed while it was being read", file.string());
  }

  int64_t size() const override { return tokens_->size(); }
  Row row(int64_t index) const override { return tokens_->row(index); }
  void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    tokens_->read(index, start, ids, targets);
  }
  std::string identity() const override { return tokens_->identity(); }
  std::string_view json(int64_t index) const override { return rows_[index].json; }

 private:
  std::shared_ptr<const Corpus> tokens_;
  RowReader reader_;
  std::vector<RawRow> rows_;
};

}  // namespace

std::shared_ptr<const Corpus> open_prompt_corpus(const Path& file, Opening& opening) {
  require_json_rows(file, "prompts");
  return std::make_shared<PromptCorpus>(file, opening);
}

}  // namespace mbridge::train

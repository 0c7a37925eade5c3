#include "core/base/error.hpp"
#include "core/base/interrupt.hpp"
#include "core/base/scored_place.hpp"
#include "core/base/threads.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/row_reader.hpp"
#include "core/train/data/scored_rows.hpp"

namespace mbridge::train {
namespace {

constexpr size_t kBatchBytes = 8 << 20;

// They stay out of the token cache, as what they mean depends on the model.
std::vector<float> targets_in(const Path& file, const Scoring& scoring, int threads) {
  std::vector<float> targets;
  const auto width = static_cast<size_t>(scoring.targets());
  RowReader reader(file);
  for (std::vector<RawRow> rows; !(rows = reader.next(kBatchBytes)).empty();) {
    throw_if_interrupted();
    const size_t first = targets.size();
    targets.resize(first + rows.size() * width);
    std::vector<std::string> faults(rows.size());
    parallel_for(rows.size(), threads, [&](size_t i, int) {
      try {
        read_targets(rows[i].json, scoring, std::span(targets).subspan(first + i * width, width));
      } catch (const Error& error) {
        faults[i] = error.what();
      }
    });
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!faults[i].empty()) fail("{}, line {}: {}", file.string(), rows[i].line, faults[i]);
    }
  }
  return targets;
}

class ScoredCorpus final : public Corpus {
 public:
  ScoredCorpus(const Path& file, Opening& opening)
      : scoring_(opening.context.scoring.value()),
        targets_(targets_in(file, scoring_, opening.context.threads)),
        tokens_(open_json_corpus(file, opening)) {
    if (std::ssize(targets_) != size() * scoring_.targets()) fail("{} changed while it was being read", file.string());
  }

  int64_t size() const override { return tokens_->size(); }

  // Any start of one text can be scored, and a pair only whole.
  Row row(int64_t index) const override {
    const int64_t length = tokens_->row(index).length;
    return {length, scoring_.kind == Scoring::Kind::pairs ? length - 1 : 0, false};
  }

  void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    tokens_->read(index, start, ids, targets);
  }

  std::string identity() const override { return tokens_->identity() + fingerprint(bytes_of(targets_)); }

  // Each text becomes a document, with a label on the token that is scored.
  void finish(int64_t index, Sample& sample) const override {
    const int32_t length = sample.lengths.back();
    sample.lengths.pop_back();
    const std::span ids = std::span(sample.ids).last(length), labels = std::span(sample.labels).last(length);
    tokens_->read(index, 0, ids, labels);
    for (int32_t first = 0, end = 1; end <= length; ++end) {
      if (std::exchange(labels[end - 1], kNoLabel) == kNoLabel && end < length) continue;
      labels[first + scored_place(ids.subspan(first, end - first), scoring_.padding)] = 0;
      sample.lengths.push_back(end - std::exchange(first, end));
    }
    const std::span own = std::span(targets_).subspan(index * scoring_.targets(), scoring_.targets());
    sample.targets.insert(sample.targets.end(), own.begin(), own.end());
  }

 private:
  Scoring scoring_;
  std::vector<float> targets_;
  std::shared_ptr<const Corpus> tokens_;
};

}  // namespace

std::shared_ptr<const Corpus> open_scored_corpus(const Path& file, Opening& opening) {
  require_json_rows(file, "a classifier's data");
  return std::make_shared<ScoredCorpus>(file, opening);
}

}  // namespace mbridge::train

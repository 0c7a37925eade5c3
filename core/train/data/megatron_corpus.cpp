#include <algorithm>
#include <limits>

#include "core/base/error.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/corpus.hpp"
#include "core/train/data/files.hpp"

namespace mbridge::train {
namespace {

// The index: magic, version (8 bytes), token type (1), the counts of sequences and of document marks (8 each); then
// each sequence's length (4) and byte offset (8), and the sequence at which each document starts (8).
constexpr std::string_view kMagic{"MMIDIDX\0\0\1\0\0\0\0\0\0\0", 17};
constexpr size_t kHeaderSize = 34;

template <class Token>
class MegatronCorpus final : public Corpus {
 public:
  MegatronCorpus(const std::string& prefix, MappedFile index, const Opening& opening)
      : index_(std::move(index)), tokens_(prefix + ".bin", opening.files) {
    const DataContext& context = opening.context;
    read_index(prefix);
    const int32_t placeholder = context.images ? context.images->token : -1;
    const std::string purpose =
        std::to_string(index_.text()[kMagic.size()]) + (context.images ? fmt::format(" {}", placeholder) : "");
    const Scan scan = scan_file(prefix + ".bin", context.threads, purpose, [&](std::string_view block) {
      return context.images && holds(block, placeholder) ? std::numeric_limits<int64_t>::max() : highest(block);
    });
    identity_ = scan.fingerprint + scan_file(prefix + ".idx", context.threads).fingerprint;
    if (scan.highest >= context.vocabulary) fail_at_first_stray(prefix, context.vocabulary, placeholder);
  }

  int64_t size() const override { return documents_; }
  Row row(int64_t index) const override { return {start_of(index + 1) - start_of(index), 1, true}; }

  void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    std::ranges::copy(tokens_.read(start_of(index) + start, ids.size()), ids.begin());
    std::ranges::copy(ids, targets.begin());
  }

  std::string identity() const override { return identity_; }

 private:
  static int64_t highest(std::string_view block) {
    Token least = 0;
    Token most = 0;
    for (size_t i = 0; i < block.size() / sizeof(Token); ++i) {
      least = std::min(least, load<Token>(block.data(), i));
      most = std::max(most, load<Token>(block.data(), i));
    }
    return least < Token() ? std::numeric_limits<int64_t>::max() : most;
  }

  static bool holds(std::string_view block, int32_t id) {
    size_t found = 0;
    for (size_t i = 0; i < block.size() / sizeof(Token); ++i)
      found += std::cmp_equal(load<Token>(block.data(), i), id) ? 1 : 0;
    return found > 0;
  }

  int64_t start_of(int64_t document) const {
    const auto sequence = load<uint64_t>(marks_, document);
    return (sequence == sequences_ ? tokens_.bytes() : load<uint64_t>(offsets_, sequence)) / sizeof(Token);
  }

  void read_index(const std::string& prefix) {
    const std::string_view index = index_.text();
    const auto require = [&](bool holds, std::string_view fault) {
      if (!holds) fail("{}.idx is truncated or damaged: {}", prefix, fault);
    };
    sequences_ = load<uint64_t>(&index[kHeaderSize - 16]);
    const auto marks = load<uint64_t>(&index[kHeaderSize - 8]);
    require(std::max(sequences_, marks) < index.size() && marks > 0 &&
                index.size() >= kHeaderSize + 12 * sequences_ + 8 * marks,
            "its size does not fit its header");
    if (index.size() > kHeaderSize + 12 * sequences_ + 8 * marks)
      fail("{}.idx is longer than its header says. Multimodal data are not supported.", prefix);
    const char* const lengths = index.data() + kHeaderSize;
    offsets_ = lengths + 4 * sequences_;
    marks_ = offsets_ + 8 * sequences_;
    documents_ = marks - 1;

    uint64_t end = 0;
    for (uint64_t i = 0; i < sequences_; ++i) {
      require(load<uint64_t>(offsets_, i) == end && load<int32_t>(lengths, i) >= 0, "its sequences do not adjoin");
      end += load<int32_t>(lengths, i) * sizeof(Token);
    }
    if (end != tokens_.bytes())
      fail("{0}.bin has {1} bytes, but {0}.idx describes {2}. Copy both again.", prefix, tokens_.bytes(), end);
    require(load<uint64_t>(marks_) == 0 && load<uint64_t>(marks_, documents_) == sequences_,
            "its documents do not cover its sequences");
    for (int64_t i = 0; i < documents_; ++i)
      require(load<uint64_t>(marks_, i) <= load<uint64_t>(marks_, i + 1), "its documents are out of order");
    index_.release();
  }

  void fail_at_first_stray(const std::string& prefix, int64_t vocabulary, int32_t placeholder) const {
    for (int64_t document = 0; document < documents_; ++document) {
      for (const int64_t id : tokens_.read(start_of(document), row(document).length)) {
        if (id < 0 || id >= vocabulary)
          fail_outside_vocabulary(fmt::format("{}.bin, document {}", prefix, document), id, vocabulary);
        if (id == placeholder) fail("{}.bin, document {}: {}", prefix, document, stray_placeholder(placeholder));
      }
    }
  }

  MappedFile index_;
  FileArray<Token> tokens_;
  uint64_t sequences_ = 0;
  int64_t documents_ = 0;
  const char* offsets_ = nullptr;
  const char* marks_ = nullptr;
  std::string identity_;
};

}  // namespace

std::shared_ptr<const Corpus> open_megatron_corpus(const std::string& prefix, const Opening& opening) {
  const MappedFile index(prefix + ".idx");
  if (!index.text().starts_with(kMagic) || index.text().size() < kHeaderSize)
    fail("{}.idx is not the index of a Megatron dataset (MMIDIDX, version 1)", prefix);
  switch (const int type = load<uint8_t>(index.text().data(), kMagic.size())) {
    case 1: return std::make_shared<MegatronCorpus<uint8_t>>(prefix, index, opening);
    case 3: return std::make_shared<MegatronCorpus<int16_t>>(prefix, index, opening);
    case 4: return std::make_shared<MegatronCorpus<int32_t>>(prefix, index, opening);
    case 5: return std::make_shared<MegatronCorpus<int64_t>>(prefix, index, opening);
    case 8: return std::make_shared<MegatronCorpus<uint16_t>>(prefix, index, opening);
    default: fail("{}.idx has the element type {}, which is not one for token ids", prefix, type);
  }
}

}  // namespace mbridge::train

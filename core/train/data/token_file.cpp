#include "core/train/data/token_file.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/cache.hpp"

namespace mbridge::train {
namespace {

using Kind = TokenRow::Kind;

constexpr size_t kWriteSize = 1 << 20;

struct Entry {
  uint64_t offset;  // in words
  uint64_t line;
  uint32_t length;
  uint32_t first_target;
  Kind kind;
  uint32_t unused = 0;
};

struct Footer {
  uint64_t words;
  uint64_t rows;
  uint64_t highest_id;
  std::array<char, 16> identity;
};

int32_t id_of(uint32_t word) { return static_cast<int32_t>(word & ~kNoLoss); }
uint64_t runs_of(Kind kind) { return kind == Kind::relabelled ? 2 : 1; }

class TokenFile final : public Corpus {
 public:
  TokenFile(const Path& path, std::shared_ptr<FileSet> files) : file_(path), words_(path, std::move(files)) {
    const std::string_view all = file_.text();
    if (all.size() >= sizeof footer_) footer_ = load<Footer>(&all[all.size() - sizeof footer_]);
    if (all.size() != footer_.words * sizeof(uint32_t) + footer_.rows * sizeof(Entry) + sizeof footer_)
      fail("the cached tokens in {} are damaged. Remove that file.", path.string());
  }

  int64_t size() const override { return footer_.rows; }

  Row row(int64_t index) const override {
    const Entry found = entry(index);
    return {found.length, found.first_target, found.kind == Kind::plain_text};
  }

  void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    const Entry found = entry(index);
    std::vector<uint32_t> words = words_.read(found.offset + start, ids.size());
    std::ranges::transform(words, ids.begin(), id_of);
    if (found.kind == Kind::relabelled) words = words_.read(found.offset + found.length + start, ids.size());
    std::ranges::transform(words, targets.begin(),
                           [](uint32_t word) { return word < kNoLoss ? id_of(word) : kNoLabel; });
  }

  std::string identity() const override { return {footer_.identity.begin(), footer_.identity.end()}; }

  void check_vocabulary(const std::string& source, int64_t vocabulary) const {
    if (std::cmp_less(footer_.highest_id, vocabulary)) return;
    for (uint64_t index = 0; index < footer_.rows; ++index) {
      const Entry found = entry(index);
      for (const uint32_t word : words_.read(found.offset, found.length * runs_of(found.kind))) {
        if (id_of(word) >= vocabulary)
          fail_outside_vocabulary(fmt::format("{}, line {}", source, found.line), id_of(word), vocabulary);
      }
    }
  }

 private:
  Entry entry(uint64_t index) const {
    return load<Entry>(file_.text().data() + footer_.words * sizeof(uint32_t), index);
  }

  MappedFile file_;  // for its entries
  FileArray<uint32_t> words_;
  Footer footer_{};
};

}  // namespace

void TokenFileWriter::add(const TokenRow& row, int64_t line) {
  const size_t length = row.words.size() / runs_of(row.kind);
  const std::span labels = std::span(row.words).last(length);
  uint32_t first_target = 1;
  while (first_target < length && (labels[first_target] & kNoLoss) != 0) ++first_target;
  uint32_t highest = 0;
  for (const uint32_t word : row.words) highest = std::max(highest, word & ~kNoLoss);
  highest_id_ = std::max<uint64_t>(highest_id_, highest);

  const Entry entry{.offset = (file_.size() + unwritten_words_.size()) / sizeof(uint32_t),
                    .line = static_cast<uint64_t>(line),
                    .length = static_cast<uint32_t>(length),
                    .first_target = first_target,
                    .kind = row.kind};
  // Line numbers stay out of the identity, as blank lines change no sample.
  shapes_ = crc32(bytes_of(std::array{shapes_, entry.length, static_cast<uint32_t>(row.kind)}));
  unwritten_words_ += bytes_of(row.words);
  unwritten_entries_ += bytes_of(entry);
  if (unwritten_words_.size() + unwritten_entries_.size() >= kWriteSize) flush();
}

void TokenFileWriter::flush() {
  file_.append(unwritten_words_);
  entries_.append(unwritten_entries_);
  unwritten_words_.clear();
  unwritten_entries_.clear();
}

void TokenFileWriter::commit(const Path& destination, int threads) {
  flush();
  Footer footer{file_.size() / sizeof(uint32_t), entries_.size() / sizeof(Entry), highest_id_};
  fingerprint(scan_file(file_.path(), threads).fingerprint + std::to_string(shapes_))
      .copy(footer.identity.data(), footer.identity.size());
  const InputFile entries(entries_.path());
  for (uint64_t done = 0; done < entries.size(); done += kWriteSize)
    file_.append(entries.read_string(done, std::min(kWriteSize, entries.size() - done)));
  file_.append(bytes_of(footer));
  file_.commit(destination);
}

std::shared_ptr<const Corpus> open_token_file(const Path& path, const std::string& source, const Opening& opening) {
  auto file = std::make_shared<TokenFile>(path, opening.files);
  file->check_vocabulary(source, opening.context.vocabulary);
  return file;
}

}  // namespace mbridge::train

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/threads.hpp"
#include "core/io/progress.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/id_rows.hpp"
#include "core/train/data/row_reader.hpp"

namespace mbridge::train {
namespace {

constexpr size_t kBatchBytesPerThread = 2 << 20;

// Without labels, all of the row's ids are the prompt. With them, it is what comes before the last answer.
void cut_to_prompt(TokenRow& row) {
  std::vector<uint32_t>& words = row.words;
  if (row.kind == TokenRow::Kind::relabelled) fail("its labels differ from its input_ids, so it has no clear prompt");
  const auto is_given = [](uint32_t word) { return (word & kNoLoss) != 0; };
  const auto end = std::find_if(std::find_if_not(words.rbegin(), words.rend(), is_given), words.rend(), is_given);
  if (end != words.rend()) words.erase(end.base(), words.end());
  if (words.empty()) fail("the prompt has no tokens");
  for (uint32_t& word : words) word |= kNoLoss;
  words.push_back(0);
}

// Turns a file's rows into tokens. Python is started by the first row that needs it.
class Encoder {
 public:
  Encoder(const Path& file, Opening& opening) : file_(file.string()), opening_(opening) {}

  bool used_tokenizer() const { return used_tokenizer_; }

  std::vector<TokenRow> encode(std::span<const RawRow> rows) {
    std::vector<std::optional<TokenRow>> parsed(rows.size());
    std::vector<std::string> faults(rows.size());
    parallel_for(rows.size(), opening_.context.threads, [&](size_t i, int) {
      try {
        parsed[i] = read_id_row(rows[i].json);
        if (parsed[i] && opening_.context.wants_prompts) cut_to_prompt(*parsed[i]);
      } catch (const Error& error) {
        faults[i] = error.what();
      }
    });
    std::vector<RawRow> texts;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!faults[i].empty()) fail_at(rows[i], faults[i]);
      if (!parsed[i]) texts.push_back(rows[i]);
    }
    std::vector<TokenRow> tokenised = texts.empty() ? std::vector<TokenRow>() : tokenise(texts);
    std::vector<TokenRow> all;
    all.reserve(rows.size());
    auto next = tokenised.begin();
    for (std::optional<TokenRow>& row : parsed) all.push_back(std::move(row ? *row : *next++));
    return all;
  }

 private:
  [[noreturn]] void fail_at(const RawRow& row, std::string_view fault) const {
    fail("{}, line {}: {}", file_, row.line, fault);
  }

  // The rows travel as they are written, as a chat template shows the order of a tool's keys.
  std::vector<TokenRow> tokenise(const std::vector<RawRow>& rows) {
    if (!holds_tokenizer(opening_.tokenizer.folder))
      fail_at(rows[0], "this row needs a tokenizer, and the model has none. Name one with dataset.tokenizer.");
    if (!std::exchange(used_tokenizer_, true)) log::info("tokenising {}", file_);
    if (!opening_.process) opening_.process.emplace(opening_.tokenizer);
    std::string joined;
    for (const RawRow& row : rows) joined.append(row.json) += '\0';
    const auto [answer, payload] = opening_.process->ask(
        {{"do", "rows"}, {"workers", opening_.context.threads}, {"prompts", opening_.context.wants_prompts}}, joined);
    if (answer.contains("bad_row")) fail_at(rows.at(answer["bad_row"]), answer.at("fault").get<std::string>());
    for (const std::string warning : answer.at("warnings")) {
      if (opening_.warnings.insert(warning).second) log::warning("{}: {}", file_, warning);
    }

    // For each row: its kind, its count of words, and the words.
    const MemoryBytes reply(payload, "the tokenizer's reply");
    std::vector<TokenRow> tokenised(rows.size());
    uint64_t offset = 0;
    const auto take = [&](std::span<uint32_t> words) {
      reply.read(std::exchange(offset, offset + words.size_bytes()), std::as_writable_bytes(words));
    };
    for (TokenRow& row : tokenised) {
      std::array<uint32_t, 2> head{};
      take(head);
      row = {static_cast<TokenRow::Kind>(head[0]), std::vector<uint32_t>(head[1])};
      take(row.words);
    }
    return tokenised;
  }

  std::string file_;
  Opening& opening_;
  bool used_tokenizer_ = false;
};

}  // namespace

std::shared_ptr<const Corpus> open_json_corpus(const Path& file, Opening& opening) {
  const DataContext& context = opening.context;
  const FileStamp stamp = stamp_of(file);
  const std::string name = fmt::format("{}-v{}{}", scan_file(file, context.threads).fingerprint, kTokenFileVersion,
                                       context.wants_prompts ? "-prompts" : "");
  const Path folder = token_cache_folder();
  // Tokens that came from no tokenizer serve every model.
  const auto cached = [&](bool tokenised) {
    if (tokenised && opening.tokenizer_fingerprint.empty())
      opening.tokenizer_fingerprint = fingerprint_of(opening.tokenizer);
    return folder / (name + (tokenised ? "-" + opening.tokenizer_fingerprint : "") + ".tokens");
  };
  const auto find = [&]() -> std::shared_ptr<const Corpus> {
    for (const bool tokenised : {false, true}) {
      const Path path = cached(tokenised);
      if (exists(path)) return open_token_file(path, file.string(), opening);
    }
    return nullptr;
  };
  if (auto corpus = find()) return corpus;
  const Descriptor lock = lock_in_cache(name);
  if (auto corpus = find()) return corpus;

  RowReader reader(file);
  Encoder encoder(file, opening);
  TokenFileWriter writer(folder);
  Progress progress("reading " + file.filename().string(), reader.size(), context.show_progress);
  for (std::vector<RawRow> rows; !(rows = reader.next(kBatchBytesPerThread * context.threads)).empty();) {
    throw_if_interrupted();
    const std::vector<TokenRow> encoded = encoder.encode(rows);
    for (size_t i = 0; i < rows.size(); ++i) writer.add(encoded[i], rows[i].line);
    progress.reach(reader.position(), reader.size());
  }
  if (!stamp_of(file).same_content(stamp)) fail("{} changed while it was being read", file.string());
  const Path path = cached(encoder.used_tokenizer());
  writer.commit(path, context.threads);
  return open_token_file(path, file.string(), opening);
}

}  // namespace mbridge::train

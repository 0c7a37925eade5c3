#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/threads.hpp"
#include "core/io/crc.hpp"
#include "core/io/progress.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/id_rows.hpp"
#include "core/train/data/image_index.hpp"
#include "core/train/data/row_reader.hpp"
#include "core/train/data/scored_rows.hpp"

namespace mbridge::train {
namespace {

constexpr size_t kBatchBytesPerThread = 2 << 20;
constexpr size_t kImageRowsPerThread = 128;  // a short row may stand for much work, and for many tokens

struct EncodedRow {
  TokenRow tokens;
  std::vector<RowImage> images;
};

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

  std::vector<EncodedRow> encode(std::span<const RawRow> rows) {
    std::vector<std::optional<TokenRow>> parsed(rows.size());
    std::vector<std::string> faults(rows.size());
    parallel_for(rows.size(), opening_.context.threads, [&](size_t i, int) {
      try {
        parsed[i] = (opening_.context.scoring ? read_scored_ids : read_id_row)(rows[i].json);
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
    std::vector<EncodedRow> tokenised = texts.empty() ? std::vector<EncodedRow>() : tokenise(texts);
    std::vector<EncodedRow> all;
    all.reserve(rows.size());
    auto next = tokenised.begin();
    for (std::optional<TokenRow>& row : parsed) all.push_back(row ? EncodedRow{std::move(*row)} : std::move(*next++));
    const std::optional<ImageIntake>& intake = opening_.context.images;
    for (size_t i = 0; intake && i < rows.size(); ++i) {
      try {
        expand_placeholders(all[i].tokens, all[i].images, *intake);
      } catch (const Error& error) {
        fail_at(rows[i], error.what());
      }
    }
    return all;
  }

 private:
  [[noreturn]] void fail_at(const RawRow& row, std::string_view fault) const {
    fail("{}, line {}: {}", file_, row.line, fault);
  }

  // The rows travel as they are written, as a chat template shows the order of a tool's keys.
  std::vector<EncodedRow> tokenise(const std::vector<RawRow>& rows) {
    if (!holds_tokenizer(opening_.tokenizer.folder))
      fail_at(rows[0], "this row needs a tokenizer, and the model has none. Name one with dataset.tokenizer.");
    if (!std::exchange(used_tokenizer_, true)) log::info("tokenising {}", file_);
    if (!opening_.process) opening_.process.emplace(opening_.tokenizer);
    std::string joined;
    for (const RawRow& row : rows) joined.append(row.json) += '\0';
    const DataContext& context = opening_.context;
    const Json request{{"do", "rows"},
                       {"workers", context.threads},
                       {"prompts", context.wants_prompts},
                       {"scored", context.scoring.has_value()},
                       {"images", context.images ? opening_.image_cache->request(image_folder_of(file_)) : Json()},
                       {"no_images", context.images ? context.images->refusal : "the model takes only text"}};
    const auto [answer, payload] = opening_.process->ask(request, joined, throw_if_interrupted);
    if (answer.contains("bad_row")) fail_at(rows.at(answer["bad_row"]), answer.at("fault").get<std::string>());
    for (const std::string warning : answer.at("warnings")) {
      if (opening_.warnings.insert(warning).second) log::warning("{}: {}", file_, warning);
    }

    // For each row: its kind, its count of words, and the words.
    const MemoryBytes reply(payload, "the tokenizer's reply");
    std::vector<EncodedRow> tokenised(rows.size());
    uint64_t offset = 0;
    const auto take = [&](std::span<uint32_t> words) {
      reply.read(std::exchange(offset, offset + words.size_bytes()), std::as_writable_bytes(words));
    };
    for (auto& [row, images] : tokenised) {
      std::array<uint32_t, 2> head{};
      take(head);
      row = {static_cast<TokenRow::Kind>(head[0]), std::vector<uint32_t>(head[1])};
      take(row.words);
    }
    for (const Json& note : answer.at("images")) tokenised.at(note.at("row")).images.push_back(row_image_of(note));
    return tokenised;
  }

  std::string file_;
  Opening& opening_;
  bool used_tokenizer_ = false;
};

// Where the cache keeps what a file comes to.
class Entries {
 public:
  Entries(const Path& file, Opening& opening) : file_(file), opening_(opening) {
    const DataContext& context = opening.context;
    name_ = fmt::format("{}-v{}{}", scan_file(file, context.threads).fingerprint, kTokenFileVersion,
                        context.wants_prompts ? "-prompts" : "");
    if (context.scoring) name_ += "-scored";
    if (context.images) name_ += fmt::format("-{}", context.images->token);
  }

  const std::string& name() const { return name_; }

  // Tokens that came from no tokenizer serve every model. `images` is the identity of their index.
  Path tokens(bool tokenised, const std::string& images = "") const {
    return token_cache_folder() / (stem(tokenised) + (images.empty() ? "" : "-" + images) + ".tokens");
  }

  Path image_index() const {
    const std::string setting = fingerprint(opening_.image_cache->salt() + image_folder_of(file_).string());
    return token_cache_folder() / fmt::format("{}-{}.images", stem(true), setting);
  }

  std::shared_ptr<const Corpus> open(bool tokenised, const std::string& images = "") const {
    auto corpus = open_token_file(tokens(tokenised, images), file_.string(), opening_);
    return images.empty() ? corpus : with_images(corpus, image_index(), file_, opening_.image_cache);
  }

  std::shared_ptr<const Corpus> find() const {
    for (const bool tokenised : {false, true}) {
      if (exists(tokens(tokenised))) return open(tokenised);
    }
    const DataContext& context = opening_.context;
    if (!context.images || !context.images->refusal.empty()) return nullptr;
    const std::optional<std::string> images = current_image_index(image_index(), context.threads);
    return images && exists(tokens(true, *images)) ? open(true, *images) : nullptr;
  }

 private:
  std::string stem(bool tokenised) const {
    if (tokenised && opening_.tokenizer_fingerprint.empty())
      opening_.tokenizer_fingerprint = fingerprint_of(opening_.tokenizer);
    return name_ + (tokenised ? "-" + opening_.tokenizer_fingerprint : "");
  }

  const Path& file_;
  Opening& opening_;
  std::string name_;
};

}  // namespace

std::shared_ptr<const Corpus> open_json_corpus(const Path& file, Opening& opening) {
  const DataContext& context = opening.context;
  const FileStamp stamp = stamp_of(file);
  const Entries entries(file, opening);
  if (auto corpus = entries.find()) return corpus;
  const Descriptor lock = lock_in_cache(entries.name());
  if (auto corpus = entries.find()) return corpus;

  RowReader reader(file);
  Encoder encoder(file, opening);
  TokenFileWriter writer(token_cache_folder());
  ImageIndexWriter images(token_cache_folder());
  Progress progress("reading " + file.filename().string(), reader.size(), context.show_progress);
  const size_t most_rows = context.images ? kImageRowsPerThread * context.threads : SIZE_MAX;
  int64_t index = 0;
  for (std::vector<RawRow> rows; !(rows = reader.next(kBatchBytesPerThread * context.threads, most_rows)).empty();) {
    throw_if_interrupted();
    const std::vector<EncodedRow> encoded = encoder.encode(rows);
    for (size_t i = 0; i < rows.size(); ++i) {
      writer.add(encoded[i].tokens, rows[i].line);
      images.add({index++, rows[i].line, reader.offset_of(rows[i]), rows[i].json.size()}, encoded[i].images);
    }
    progress.reach(reader.position(), reader.size());
  }
  if (!stamp_of(file).same_content(stamp)) fail("{} changed while it was being read", file.string());
  // If an image's file was only touched, the same tokens are already there, and other ranks or runs are reading them.
  const Path path = entries.tokens(encoder.used_tokenizer(), images.identity());
  if (!exists(path)) writer.commit(path, context.threads);
  if (!images.empty()) images.commit(entries.image_index());
  return entries.open(encoder.used_tokenizer(), images.identity());
}

}  // namespace mbridge::train

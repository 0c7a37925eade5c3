#pragma once

#include <memory>
#include <set>

#include "core/io/file_set.hpp"
#include "core/train/data/dataset.hpp"
#include "core/train/data/image_cache.hpp"
#include "core/train/data/tokenizer_process.hpp"

namespace mbridge::train {

// The tokenised rows of one file, all within the vocabulary. Several threads may read it at once.
class Corpus {
 public:
  struct Row {
    int64_t length;
    int64_t first_target;  // the first token after the row's first that carries loss; at least `length` if none does
    bool is_plain_text;    // every token carries loss, and the row may be split
    ImageLoad images;
    int64_t images_end = 0;  // the row cannot be cut before this token
  };

  virtual ~Corpus() = default;

  virtual int64_t size() const = 0;
  virtual Row row(int64_t index) const = 0;

  // Fills `ids` from token `start` on, and `targets` with what is to be predicted in each one's place, or kNoLabel.
  virtual void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const = 0;

  // Adds all of the row's.
  virtual void read_images(int64_t /*index*/, Sample& /*sample*/) const {}

  virtual std::string identity() const = 0;
  virtual std::string_view json(int64_t /*index*/) const { return {}; }  // only of prompts

  // Completes the sample, whose last document is this row's.
  virtual void finish(int64_t /*index*/, Sample& /*sample*/) const {}
};

// What all the files of a run are opened with.
struct Opening {
  DataContext context;
  TokenizerFiles tokenizer;
  std::shared_ptr<FileSet> files = std::make_shared<FileSet>();
  std::shared_ptr<ImageCache> image_cache;  // if the model takes images

  // Made when a file first needs them.
  std::string tokenizer_fingerprint;
  std::optional<TokenizerProcess> process;
  std::set<std::string> warnings;  // that the process has given
};

// A JSONL or JSON file, through the token cache.
std::shared_ptr<const Corpus> open_json_corpus(const Path& file, Opening& opening);

// The same, when the context wants prompts. It also has the rows' JSON.
std::shared_ptr<const Corpus> open_prompt_corpus(const Path& file, Opening& opening);

// The same, when the context has a classifier's scoring. It also has the rows' targets.
std::shared_ptr<const Corpus> open_scored_corpus(const Path& file, Opening& opening);

// Those in a folder, or else the path itself.
std::vector<Path> data_files(const Path& path);

// Refuses Megatron's files for `what`.
void require_json_rows(const Path& file, std::string_view what);

// Megatron's PREFIX.bin and PREFIX.idx, where they lie.
std::shared_ptr<const Corpus> open_megatron_corpus(const std::string& prefix, const Opening& opening);

[[noreturn]] void fail_outside_vocabulary(const std::string& place, int64_t id, int64_t vocabulary);

// The fault of a row that holds an image's placeholder without the image.
std::string stray_placeholder(int32_t token);

}  // namespace mbridge::train

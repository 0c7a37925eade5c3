#include "core/train/data/dataset.hpp"

#include <algorithm>
#include <cmath>
#include <thread>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/hub.hpp"
#include "core/train/data/blend.hpp"
#include "core/train/data/permutation.hpp"
#include "core/train/data/row_samples.hpp"

namespace mbridge::train {
namespace {

// Runs with different seeds validate on the same samples.
constexpr uint64_t kValidationSeed = 0x76616c6964;

struct OpenPart {
  std::string name;
  std::optional<double> weight;
  std::vector<Selection> rows;
};

std::shared_ptr<const Corpus> open_corpus(const Path& path, Opening& opening) {
  if (opening.context.scoring) return open_scored_corpus(path, opening);
  if (opening.context.wants_prompts) return open_prompt_corpus(path, opening);
  if (path.extension() == ".bin" || path.extension() == ".idx")
    return open_megatron_corpus(Path(path).replace_extension(), opening);
  const auto has_sibling = [&](const char* ending) { return exists(Path(path).concat(ending)); };
  if (!is_regular_file(path) && (has_sibling(".idx") || has_sibling(".bin")))
    return open_megatron_corpus(path, opening);
  return open_json_corpus(path, opening);
}

std::vector<OpenPart> open_parts(const std::vector<Recipe::Dataset::Part>& parts, Opening& opening) {
  std::vector<OpenPart> opened;
  for (const auto& [path, weight] : parts) {
    OpenPart& part = opened.emplace_back(OpenPart{path, weight});
    for (const Path& file : data_files(path)) {
      const auto corpus = open_corpus(file, opening);
      part.rows.push_back({corpus, 0, corpus->size()});
    }
  }
  return opened;
}

// Moves a share of the part's rows to the result: each file's last, or with shuffling any.
OpenPart hold_out(OpenPart& part, const Recipe::Dataset& dataset) {
  int64_t total = 0;
  for (const Selection& rows : part.rows) total += rows.count;
  if (total < 2) fail("{} has too few rows for dataset.validation_split", part.name);
  const int64_t wanted = std::clamp<int64_t>(std::llround(total * dataset.validation_split), 1, total - 1);

  OpenPart held{part.name};
  int64_t seen = 0;
  int64_t taken = 0;
  for (Selection& rows : part.rows) {
    seen += rows.count;
    const auto count = static_cast<int64_t>(static_cast<__int128>(wanted) * seen / total) - taken;
    taken += count;
    rows.count -= count;
    if (dataset.shuffle) rows.seed = kValidationSeed;
    held.rows.push_back({rows.corpus, rows.count, count, rows.seed});
  }
  return held;
}

std::unique_ptr<Samples> samples_of(const std::vector<OpenPart>& parts, const Recipe::Dataset& dataset,
                                    const DataContext& context, const std::string& purpose) {
  if (!parts.at(0).weight) {
    std::vector<Selection> rows;
    std::vector<std::string> names;
    for (const OpenPart& part : parts) {
      rows.insert(rows.end(), part.rows.begin(), part.rows.end());
      names.push_back(part.name);
    }
    return samples_of_rows(rows, dataset, context, purpose + list_some(names, 3));
  }
  std::vector<WeightedSamples> weighted;
  for (const OpenPart& part : parts) {
    DataContext own = context;
    own.seed = mix(context.seed, weighted.size());
    weighted.push_back({samples_of_rows(part.rows, dataset, own, purpose + part.name), part.weight.value()});
  }
  return blend(weighted);
}

}  // namespace

std::vector<Path> data_files(const Path& path) {
  if (!is_directory(path) || exists(Path(path).concat(".idx"))) return {path};
  std::vector<Path> files;
  for (const std::string& name : list_folder(path)) {
    const bool is_data = name.ends_with(".jsonl") || name.ends_with(".json") || name.ends_with(".idx");
    if (is_data && !name.starts_with('.')) files.push_back(path / name);
  }
  if (files.empty()) fail("{} holds no .jsonl, .json or .idx file", path.string());
  return files;
}

void require_json_rows(const Path& file, std::string_view what) {
  if (file.extension() == ".bin" || file.extension() == ".idx" || exists(Path(file).concat(".idx")))
    fail("{} is Megatron's token format, and {} must be rows of JSON", file.string(), what);
}

void fail_outside_vocabulary(const std::string& place, int64_t id, int64_t vocabulary) {
  fail("{}: token id {} is outside the model's vocabulary of {}. Is the tokenizer another model's?", place, id,
       vocabulary);
}

std::string stray_placeholder(int32_t token) {
  return fmt::format("it holds token {}, the model's placeholder for images, where there is no image. Remove that.",
                     token);
}

Path tokenizer_folder(const Recipe::Dataset& dataset, const DataContext& context) {
  if (dataset.tokenizer.empty() || !dataset.new_special_tokens.empty()) return context.tokenizer_folder;
  Path folder = dataset.tokenizer;
  if (!exists(folder) && hub::is_model_id(dataset.tokenizer)) {
    try {
      folder = hub::resolve({.id = dataset.tokenizer, .weights = false}).folder;
    } catch (const Error& error) {
      fail("dataset.tokenizer: there is no folder {}, and it cannot be had from the hub: {}", dataset.tokenizer,
           error.what());
    }
  }
  if (!holds_tokenizer(folder))
    fail("dataset.tokenizer: {} is not a folder with a tokenizer, such as tokenizer.json", dataset.tokenizer);
  return folder;
}

Data open_data(const Recipe::Dataset& dataset, const DataContext& given) {
  DataContext context = given;
  if (context.threads <= 0) context.threads = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  Opening opening{context, {tokenizer_folder(dataset, context), dataset.chat_template}};
  if (context.images)
    opening.image_cache = std::make_shared<ImageCache>(dataset, *context.images);
  else if (dataset.min_pixels || dataset.max_pixels)
    fail("dataset.{}_pixels is given, and the model takes only text", dataset.min_pixels ? "min" : "max");

  std::vector<OpenPart> training = open_parts(dataset.path, opening);
  std::vector<OpenPart> validation = open_parts(dataset.validation_path, opening);
  if (dataset.validation_split > 0) {
    for (OpenPart& part : training) validation.push_back(hold_out(part, dataset));
  }
  Data data{samples_of(training, dataset, context, "")};
  context.seed = kValidationSeed;
  if (!validation.empty()) data.validation = samples_of(validation, dataset, context, "validation on ");
  return data;
}

}  // namespace mbridge::train

#include "core/train/new_tokens.hpp"

#include <mutex>
#include <sstream>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/factor.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/bridge/settings.hpp"
#include "core/train/data/tokenizer_process.hpp"

namespace mbridge::train {
namespace {

constexpr const char* kKey = "dataset.new_special_tokens";

std::vector<std::string> tokens_in(const Path& file) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string text = read_text(file);
  std::istringstream words(text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  std::vector<std::string> tokens(std::istream_iterator<std::string>(words), {});
  if (tokens.empty()) fail("{} names {}, which lists no token", kKey, file.string());
  return tokens;
}

void require_text(const std::string& token) {
  const auto written = [&](Json::error_handler_t faults) { return Json(token).dump(-1, ' ', false, faults); };
  if (token.find('\0') != std::string::npos ||
      written(Json::error_handler_t::replace) != written(Json::error_handler_t::ignore))
    fail("{} has {}, which is not UTF-8 text", kKey, written(Json::error_handler_t::replace));
}

// The data also need the configs. The folder may hold anything else.
void copy_tokenizer(const Path& from, const Path& to) {
  const auto is_needed =
      +[](const std::string& name) { return is_tokenizer_file(name) || name.ends_with("config.json"); };
  for (const SideFile& file : find_side_files(from, is_needed)) {
    create_directories((to / file.name).parent_path());
    file.write(to);
  }
  if (exists(from / kConfigFile)) copy_of(from, kConfigFile).write(to);
}

// It reads the whole table, so only ranks that hold a new row do, and once.
class MeanRow {
 public:
  MeanRow(const Source& source, size_t tensor, int64_t rows) : source_(source), tensor_(tensor), rows_(rows) {}

  float* values() {
    std::call_once(once_, [this] { compute(); });
    return mean_.data();
  }

 private:
  void compute() {
    const int64_t width = source_.tensor(tensor_).shape[1];
    std::vector<double> sums(width);
    std::vector<float> part;
    for_each_tile({{0, 0}, {rows_, width}}, std::max<int64_t>(width, 1 << 18), [&](const Box& tile) {
      part.resize(element_count(tile.size));
      source_.read(tensor_, tile, as_strided(part.data(), {width, 1}));
      for (int64_t row = 0; row < tile.size[0]; ++row) {
        for (int64_t i = 0; i < width; ++i) sums[i] += part[row * width + i];
      }
    });
    for (const double sum : sums) mean_.push_back(static_cast<float>(sum / static_cast<double>(rows_)));
  }

  const Source& source_;
  size_t tensor_;
  int64_t rows_;
  std::once_flag once_;
  std::vector<float> mean_;
};

}  // namespace

void list_new_tokens(Recipe::Dataset& keys, const Json& resumed_recipe) {
  std::vector<std::string> tokens;
  for (const std::string& item : keys.new_special_tokens) {
    for (const std::string& token : item.ends_with(".txt") ? tokens_in(item) : std::vector{item}) {
      require_text(token);
      tokens.push_back(token);
    }
  }
  keys.new_special_tokens = tokens;
  if (resumed_recipe.is_null()) return;
  const Json& saved = member(resumed_recipe, kKey);
  if (!tokens.empty() && saved != tokens) {
    throw UsageError(
        fmt::format("{} is {}, but the run that is resumed has {}. Restore it, or start a new run from its weights.",
                    kKey, show(tokens), show(saved)));
  }
  if (saved.is_null()) return;
  if (!keys.tokenizer.empty() && member(resumed_recipe, "dataset.tokenizer") != keys.tokenizer)
    throw UsageError("dataset.tokenizer cannot change, as the run that is resumed has added tokens to its own");
  keys.new_special_tokens = saved;
}

NewTokens add_new_tokens(Model& model, const std::vector<std::string>& tokens, const Path& tokenizer) {
  if (!holds_tokenizer(tokenizer))
    fail("{} needs a tokenizer, and the model has none. Name one with dataset.tokenizer.", kKey);
  NewTokens added{std::make_shared<TemporaryFolder>()};
  copy_tokenizer(tokenizer, added.tokenizer->path());
  const Json ids = TokenizerProcess({tokenizer, {}})
                       .ask({{"do", "add_tokens"}, {"tokens", tokens}, {"folder", absolute(added.tokenizer->path())}})
                       .head;
  added.first = ids.at("first");
  added.end = ids.at("end");
  const int64_t rows = count_of(model.settings, "vocab_size");
  if (added.first > rows)
    fail("the tokenizer has {} tokens, but the model only {} rows. Is it another model's?", added.first, rows);
  if (added.end > rows) model = with_vocabulary(std::move(model), added.end);
  log::info("the special tokens to add are {}", list_some(tokens));
  if (added.first == added.end) {
    log::info("the tokenizer has all of {} already, so they keep their rows", kKey);
  } else {
    log::info("the new special tokens have the ids {} to {}, and the vocabulary {}", added.first, added.end - 1,
              added.end > rows ? fmt::format("grows from {} to {} rows", rows, added.end)
                               : fmt::format("keeps its {} rows", rows));
  }
  return added;
}

void add_with_new_rows(ComputedSource& values, const std::string& name, const Dims& shape,
                       const std::shared_ptr<const Source>& from, const NewTokens& tokens) {
  const size_t tensor = from->find(name).value();
  const auto mean = std::make_shared<MeanRow>(*from, tensor, tokens.first);
  values.depend_on(from);
  values.add(
      {name, shape, DType::f32}, [=, first = tokens.first, end = tokens.end](const Box& box, const Strided& out) {
        for (const auto& [begin, stop] : {std::pair<int64_t, int64_t>{0, first}, {first, end}, {end, shape[0]}}) {
          const Box rows{{begin, 0}, {stop - begin, shape[1]}};
          if (begin == stop || !overlaps(rows, box)) continue;
          const Box part = intersection(rows, box);
          const Strided to = out.from(difference(part.offset, box.offset));
          begin == first ? copy_box(part.size, as_strided(mean->values() + part.offset[1], {0, 1}), to)
                         : from->read(tensor, part, to);
        }
      });
}

}  // namespace mbridge::train

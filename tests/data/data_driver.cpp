// Reaches the recipe, the data and the metrics without a model, for the tests and the benchmark beside it.
//   data_driver keys
//   data_driver recipe WORD...
//   data_driver schedule ITERATIONS WORD...
//   data_driver (samples | count | show) VOCABULARY EPOCHS WORD...    the model's folder gives the tokenizer
//     IMAGES, in the environment, is for a model that takes them: {"token": 7, "patch_width": 96, "merge": 2}
//   data_driver metrics SAVE TENSORBOARD RESUMED [ITERATION VALUES]...
//   data_driver tokenizer FOLDER TEXT MESSAGES
#include <cmath>
#include <map>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/dataset.hpp"
#include "core/train/data/files.hpp"
#include "core/train/data/tokenizer.hpp"
#include "core/train/metrics.hpp"
#include "core/train/schedule.hpp"

namespace {

using namespace mbridge;
using namespace mbridge::train;
using Words = std::vector<std::string>;

Recipe recipe_from(const Words& words, int first) { return read_recipe({words.begin() + first, words.end()}); }

Json schedule(const Words& words) {
  const int64_t total = std::stoll(words.at(1));
  const Schedule schedule(recipe_from(words, 2), total);
  Json rates;
  for (int64_t iteration = 1; iteration <= total; ++iteration) rates.push_back(schedule.at(iteration));
  return rates;
}

Json describe(Samples* samples, double epochs, bool listed) {
  if (samples == nullptr) return nullptr;
  Json list = Json::array();
  size_t tokens = 0;
  // Backwards, as no sample may depend on those fetched before it.
  for (int64_t position = std::llround(epochs * samples->per_epoch()); position-- > 0;) {
    const Sample sample = samples->at(position);
    tokens += sample.ids.size();
    if (!listed) continue;
    list.push_back({{"ids", sample.ids}, {"labels", sample.labels}, {"lengths", sample.lengths}});
    if (!sample.grids.empty())
      list.back().update({{"grids", sample.grids}, {"patches_crc", crc32(bytes_of(sample.patches))}});
  }
  std::reverse(list.begin(), list.end());
  const ImageLoad load = samples->most_images();
  return {{"per_epoch", samples->per_epoch()},
          {"most_tokens", samples->most_tokens()},
          {"most_documents", samples->most_documents()},
          {"most_images", {load.patches, load.images, load.largest}},
          {"identity", samples->identity()},
          {"tokens", tokens},
          {"samples", list}};
}

Json data(const Words& words) {
  const Recipe recipe = recipe_from(words, 3);
  DataContext context{std::stoll(words.at(1)), recipe.checkpoint.pretrained_checkpoint,
                      static_cast<uint64_t>(recipe.train.seed)};
  if (const auto given = environment("IMAGES")) {
    const Json images = parse_json_object(*given, "IMAGES");
    context.images = {images.at("token"), images.at("patch_width"), images.at("merge"), context.tokenizer_folder,
                      images.value("refusal", "")};
  }
  const Data data = open_data(recipe.dataset, context);
  if (words[0] == "show") return show_sample(data.training->at(0), recipe.dataset, context);
  const double epochs = std::stod(words.at(2));
  return {{"training", describe(data.training.get(), epochs, words[0] == "samples")},
          {"validation", describe(data.validation.get(), epochs, words[0] == "samples")}};
}

Json metrics(const Words& words) {
  Metrics metrics(words.at(1), words.at(2), std::stoll(words.at(3)));
  for (size_t i = 4; i < words.size(); i += 2)
    metrics.record(std::stoll(words[i]), parse_json_object(words.at(i + 1), "VALUES"));
  return nullptr;
}

Json tokenizer(const Words& words) {
  Tokenizer tokenizer(words.at(1));
  const std::vector<int32_t> ids = tokenizer.encode(words.at(2));
  return {{"ids", ids},
          {"chat", tokenizer.has_chat_template() ? Json(tokenizer.encode_chat(Json::parse(words.at(3)))) : Json()},
          {"decoded", tokenizer.decode(ids, false)},
          {"plain", tokenizer.decode(ids, true)},
          {"end_of_text", tokenizer.end_of_text().value_or(-1)},
          {"stop_tokens", tokenizer.stop_tokens()}};
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Json (*)(const Words&)> modes{
      {"keys", [](const Words&) { return Json(describe_keys()); }},
      {"recipe", [](const Words& words) { return to_json(recipe_from(words, 1)); }},
      {"schedule", schedule},
      {"samples", data},
      {"count", data},
      {"show", data},
      {"metrics", metrics},
      {"tokenizer", tokenizer}};
  try {
    const Words words(argv + 1, argv + argc);
    fmt::print("{}\n", modes.at(words.at(0))(words).dump());
    return 0;
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

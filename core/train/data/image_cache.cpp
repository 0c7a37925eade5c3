#include "core/train/data/image_cache.hpp"

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/files.hpp"

namespace mbridge::train {
namespace {

constexpr int64_t kColours = 3;

// A byte for each patch, colour and pixel follows it.
struct EntryHead {
  uint32_t crc;  // of all the rest
  std::array<int32_t, 3> grid;
  uint32_t repeats;  // of each colour's pixels within a patch
  std::array<std::array<float, 256>, kColours> values;
};

// They are read once, as a resumed run may go on to remove the checkpoint in which they lie.
std::string processor_files(const Path& folder) {
  Json files = Json::object();
  for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
    if (!folder.empty() && exists(folder / name)) files[name] = read_text(folder / name);
  }
  return files.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

ImageCache::ImageCache(const Recipe::Dataset& dataset, const ImageIntake& intake)
    : intake_(intake), folder_(absolute(cache_folder() / "images")) {
  const auto or_null = [](std::optional<int64_t> value) { return value ? Json(*value) : Json(); };
  settings_ = {{"files", processor_files(intake.processor_folder)},
               {"min_pixels", or_null(dataset.min_pixels)},
               {"max_pixels", or_null(dataset.max_pixels)},
               {"patch_width", intake.patch_width},
               {"merge", intake.merge}};
  salt_ = fingerprint(settings_.dump() + read_text(tokenizer_scripts() / "pixels.py"));
  settings_.update({{"processor", intake.processor_folder.string()},
                    {"salt", salt_},
                    {"cache", folder_.string()},
                    {"cache_bytes", static_cast<int64_t>(dataset.image_cache_gigabytes * 1e9)}});
}

Json ImageCache::request(const Path& folder) const {
  return {{"token", intake_.token}, {"folder", folder.string()}, {"settings", settings_}};
}

bool ImageCache::read(const CachedImage& image, std::vector<float>& patches) const {
  std::string entry;
  try {
    const InputFile file(folder_ / std::string(image.name.begin(), image.name.end()));
    entry = file.read_string(0, file.size());
  } catch (const Error&) {
    return false;  // any run may evict it at any time
  }
  return expand(image, entry, patches);
}

bool ImageCache::remake(const CachedImage& image, const Path& folder, std::string_view row, int64_t number,
                        std::vector<float>& patches) {
  const std::lock_guard lock(mutex_);
  if (!process_) {
    log::warning("{} lacks some images, so steps will wait for them. Is dataset.image_cache_gigabytes large enough?",
                 folder_.string());
    process_.emplace("the image processor", "serve_images.py", std::vector<std::string>());
  }
  return expand(image, process_->ask({{"images", request(folder)}, {"number", number}}, row).payload, patches);
}

bool ImageCache::expand(const CachedImage& image, std::string_view entry, std::vector<float>& patches) const {
  if (entry.size() < sizeof(EntryHead) || crc32(entry.substr(sizeof image.crc)) != image.crc) return false;
  const auto head = load<EntryHead>(entry.data());
  const std::string_view pixels = entry.substr(sizeof head);
  if (std::ssize(pixels) * head.repeats != image.patches() * intake_.patch_width) return false;

  const size_t plane = intake_.patch_width / kColours / head.repeats;
  patches.resize(patches.size() + pixels.size() * head.repeats);
  float* out = patches.data() + patches.size() - pixels.size() * head.repeats;
  for (size_t start = 0; start < pixels.size(); start += plane) {
    const std::array<float, 256>& values = head.values[start / plane % kColours];
    const float* const first = out;
    for (const char pixel : pixels.substr(start, plane)) *out++ = values[static_cast<uint8_t>(pixel)];
    for (uint32_t frame = 1; frame < head.repeats; ++frame) out = std::copy_n(first, plane, out);
  }
  return true;
}

}  // namespace mbridge::train

#pragma once

#include <mutex>

#include "core/train/data/dataset.hpp"
#include "core/train/data/tokenizer_process.hpp"

namespace mbridge::train {

// What finds an image's pixels in the cache, and shows that they are the right ones.
struct CachedImage {
  std::array<char, 32> name;
  uint32_t crc;
  std::array<int32_t, 3> grid;

  int64_t patches() const { return int64_t{grid[0]} * grid[1] * grid[2]; }
};

// The processed images of all runs, which python/pixels.py writes and evicts. Several threads may use it at once.
class ImageCache {
 public:
  ImageCache(const Recipe::Dataset& dataset, const ImageIntake& intake);

  // Of all that decides an image's patches, but for the image.
  const std::string& salt() const { return salt_; }

  // What Python needs for the images of a file in `folder`.
  Json request(const Path& folder) const;

  // Adds the image's patches, if the cache has them intact.
  bool read(const CachedImage& image, std::vector<float>& patches) const;

  // The same by way of the processor, for image `number` of a row. False if they come out as other patches now.
  bool remake(const CachedImage& image, const Path& folder, std::string_view row, int64_t number,
              std::vector<float>& patches);

 private:
  bool expand(const CachedImage& image, std::string_view entry, std::vector<float>& patches) const;

  ImageIntake intake_;
  Path folder_;
  std::string salt_;
  Json settings_;

  std::mutex mutex_;
  std::optional<TokenizerProcess> process_;
};

}  // namespace mbridge::train

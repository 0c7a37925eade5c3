#pragma once

#include "core/train/data/corpus.hpp"
#include "core/train/data/files.hpp"
#include "core/train/data/token_file.hpp"

// Which images a file's rows have. It lies in the token cache: a record for each image, their paths, and a footer.
namespace mbridge::train {

struct RowImage {
  CachedImage cached;
  std::string path;  // empty if the row itself holds the image
  FileStamp stamp;
  int64_t end = 0;  // of its placeholders among the row's tokens
};

// From the note that python/pixels.py makes of it.
RowImage row_image_of(const Json& note);

// Turns each image's one placeholder into one for each of its tokens. Fails unless each has one, and nothing else does.
void expand_placeholders(TokenRow& row, std::span<RowImage> images, const ImageIntake& intake);

struct RowPlace {
  int64_t index, line;
  uint64_t offset, bytes;  // of its JSON
};

class ImageIndexWriter {
 public:
  explicit ImageIndexWriter(const Path& folder) : records_(folder), paths_(folder) {}

  void add(const RowPlace& row, std::span<const RowImage> images);
  bool empty() const { return records_.size() == 0; }
  const std::string& identity() const { return identity_; }  // of the patches and their rows, wherever the files lie
  void commit(const Path& destination);

 private:
  PendingFile records_, paths_;
  std::string identity_;
};

// The index's identity, if it is there and no image's file has been touched since it was written.
std::optional<std::string> current_image_index(const Path& index, int threads);

// The rows of the file `source`, with their images.
std::shared_ptr<const Corpus> with_images(std::shared_ptr<const Corpus> tokens, const Path& index, const Path& source,
                                          std::shared_ptr<ImageCache> cache);

// Where the relative paths in a file of rows start.
Path image_folder_of(const Path& source);

}  // namespace mbridge::train

#include "core/train/data/image_index.hpp"

#include <algorithm>
#include <atomic>

#include "core/base/error.hpp"
#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/io/crc.hpp"

namespace mbridge::train {
namespace {

constexpr uint64_t kCopySize = 1 << 20;

struct Record {
  RowPlace row;
  CachedImage cached;
  int64_t end;
  uint64_t path_offset, path_size;
  FileStamp stamp;
};

struct Footer {
  uint64_t records, path_bytes;
  std::array<char, 16> identity;
};

class Index {
 public:
  explicit Index(const Path& path) : file_(path) {
    const std::string_view all = file_.text();
    if (all.size() >= sizeof footer_) footer_ = load<Footer>(&all[all.size() - sizeof footer_]);
    if (all.size() != footer_.records * sizeof(Record) + footer_.path_bytes + sizeof footer_)
      fail("the cached list of images in {} is damaged. Remove that file.", path.string());
  }

  std::span<const Record> records() const {
    return {reinterpret_cast<const Record*>(file_.text().data()), footer_.records};
  }
  std::span<const Record> of_row(int64_t row) const {
    const auto row_of = [](const Record& record) { return record.row.index; };
    return {std::ranges::lower_bound(records(), row, {}, row_of), std::ranges::upper_bound(records(), row, {}, row_of)};
  }
  std::string_view path(const Record& record) const {
    return file_.text().substr(records().size_bytes() + record.path_offset, record.path_size);
  }
  std::string identity() const { return {footer_.identity.begin(), footer_.identity.end()}; }

 private:
  MappedFile file_;
  Footer footer_{};
};

bool is_untouched(const Path& path, const FileStamp& then) {
  try {
    const FileStamp now = stamp_of(path);
    return now.same_content(then) && now.changed_ns == then.changed_ns;
  } catch (const Error&) {
    return false;  // reading the rows again will name the one that lacks it
  }
}

class ImageCorpus final : public Corpus {
 public:
  ImageCorpus(std::shared_ptr<const Corpus> tokens, const Path& index, Path source, std::shared_ptr<ImageCache> cache)
      : tokens_(std::move(tokens)),
        index_(index),
        index_path_(index),
        source_(std::move(source)),
        cache_(std::move(cache)) {}

  int64_t size() const override { return tokens_->size(); }

  Row row(int64_t index) const override {
    Row row = tokens_->row(index);
    for (const Record& record : index_.of_row(index)) {
      row.images.add({record.cached.patches(), 1, record.cached.patches()});
      row.images_end = record.end;
    }
    return row;
  }

  void read(int64_t index, int64_t start, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    tokens_->read(index, start, ids, targets);
  }

  void read_images(int64_t index, Sample& sample) const override {
    int64_t number = 0;
    for (const Record& record : index_.of_row(index)) {
      if (!cache_->read(record.cached, sample.patches)) remake(record, number, sample.patches);
      sample.grids.insert(sample.grids.end(), record.cached.grid.begin(), record.cached.grid.end());
      sample.image_names.push_back(record.path_size > 0 ? std::string(index_.path(record)) : place_of(record));
      ++number;
    }
  }

  std::string identity() const override { return fingerprint(tokens_->identity() + index_.identity()); }

 private:
  std::string place_of(const Record& record) const {
    return fmt::format("{}, line {}", source_.string(), record.row.line);
  }

  void remake(const Record& record, int64_t number, std::vector<float>& patches) const {
    try {
      const std::string row = InputFile(source_).read_string(record.row.offset, record.row.bytes);
      if (cache_->remake(record.cached, image_folder_of(source_), row, number, patches)) return;
    } catch (const Error& error) {
      fail("{}: {}", place_of(record), error.what());
    }
    // A new version of Pillow may have changed it, which no file's stamp would show to the next run.
    std::error_code ignored;
    std::filesystem::remove(index_path_, ignored);
    fail("{}: image {} has changed since the row was first read", place_of(record), number + 1);
  }

  std::shared_ptr<const Corpus> tokens_;
  Index index_;
  Path index_path_, source_;
  std::shared_ptr<ImageCache> cache_;
};

}  // namespace

RowImage row_image_of(const Json& note) {
  const Json& stamp = note.at("stamp");
  RowImage image{
      {.crc = note.at("crc"), .grid = note.at("grid")}, note.at("path"), {stamp.at(0), stamp.at(1), stamp.at(2)}};
  note.at("name").get<std::string>().copy(image.cached.name.data(), image.cached.name.size());
  return image;
}

void expand_placeholders(TokenRow& row, std::span<RowImage> images, const ImageIntake& intake) {
  const auto is_placeholder = [&](uint32_t word) { return std::cmp_equal(word & ~kNoLoss, intake.token); };
  const int64_t found = std::ranges::count_if(row.words, is_placeholder);
  if (images.empty() && found == 0) return;
  if (images.empty()) fail("{}", stray_placeholder(intake.token));
  if (found != std::ssize(images)) {
    fail("the row has {} image(s), but the chat template writes the model's placeholder, token {}, {} time(s)",
         images.size(), intake.token, found);
  }
  std::vector<uint32_t> words;
  auto image = images.begin();
  for (const uint32_t word : row.words) {
    if (!is_placeholder(word)) {
      words.push_back(word);
      continue;
    }
    words.insert(words.end(), image->cached.patches() / (intake.merge * intake.merge), word | kNoLoss);
    (image++)->end = std::ssize(words);
  }
  row.words = std::move(words);
}

void ImageIndexWriter::add(const RowPlace& row, std::span<const RowImage> images) {
  for (const RowImage& image : images) {
    records_.append(bytes_of(Record{row, image.cached, image.end, paths_.size(), image.path.size(), image.stamp}));
    paths_.append(image.path);
    identity_ = fingerprint(fmt::format("{} {} {} {}", identity_, row.index, image.cached.crc, image.end));
  }
}

void ImageIndexWriter::commit(const Path& destination) {
  Footer footer{records_.size() / sizeof(Record), paths_.size()};
  identity_.copy(footer.identity.data(), footer.identity.size());
  const InputFile paths(paths_.path());
  for (uint64_t done = 0; done < paths.size(); done += kCopySize)
    records_.append(paths.read_string(done, std::min(kCopySize, paths.size() - done)));
  records_.append(bytes_of(footer));
  records_.commit(destination);
}

std::optional<std::string> current_image_index(const Path& path, int threads) {
  if (!exists(path)) return std::nullopt;
  const Index index(path);
  std::atomic<bool> is_current = true;
  parallel_for(index.records().size(), threads, [&](size_t i, int) {
    throw_if_interrupted();
    const Record& record = index.records()[i];
    if (is_current && record.path_size > 0 && !is_untouched(index.path(record), record.stamp)) is_current = false;
  });
  return is_current ? std::optional(index.identity()) : std::nullopt;
}

std::shared_ptr<const Corpus> with_images(std::shared_ptr<const Corpus> tokens, const Path& index, const Path& source,
                                          std::shared_ptr<ImageCache> cache) {
  return std::make_shared<ImageCorpus>(std::move(tokens), index, source, std::move(cache));
}

Path image_folder_of(const Path& source) { return canonical(absolute(source).parent_path()); }

}  // namespace mbridge::train

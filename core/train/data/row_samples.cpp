#include "core/train/data/row_samples.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/threads.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/packing.hpp"
#include "core/train/data/permutation.hpp"

namespace mbridge::train {
namespace {

// Rows are packed a block at a time, and only the block in use is kept, so memory does not grow with the data.
// Shuffling deals the rows into blocks once; each epoch then reorders the blocks, and the samples within each.
constexpr int64_t kBlockRows = 1 << 14;

struct Piece {
  const Corpus* corpus;
  int64_t row;
  int64_t start;
  int32_t length;
  bool continues;  // the row's next token is the label of the piece's last
  ImageLoad images;
};

struct Tally {
  int64_t tokens = 0;
  int64_t split = 0;
  int64_t truncated = 0;
  int64_t dropped = 0;
  int64_t without_loss = 0;
  int64_t loss_cut_off = 0;
  int64_t images_cut_off = 0;
  int64_t images = 0;
  int64_t most_tokens = 0;
  int64_t most_documents = 0;
  ImageLoad most_images;

  void add(const Tally& other) {
    for (const auto count : {&Tally::tokens, &Tally::split, &Tally::truncated, &Tally::dropped, &Tally::without_loss,
                             &Tally::loss_cut_off, &Tally::images_cut_off, &Tally::images})
      this->*count += other.*count;
    most_tokens = std::max(most_tokens, other.most_tokens);
    most_documents = std::max(most_documents, other.most_documents);
    most_images = most_images.or_more(other.most_images);
  }
};

struct Block {
  int64_t number = -1;
  std::vector<Piece> pieces;    // sample by sample
  std::vector<int32_t> starts;  // of each sample in `pieces`, and their end
  Tally tally;

  int64_t samples() const { return std::ssize(starts) - 1; }
  std::span<const Piece> sample(int64_t index) const {
    return {pieces.data() + starts[index], pieces.data() + starts[index + 1]};
  }
};

// The run that holds `position`, given where each run starts. Runs may be empty.
int64_t run_holding(const std::vector<int64_t>& starts, int64_t position) {
  return std::ranges::upper_bound(starts, position) - starts.begin() - 1;
}

ImageLoad images_of(std::span<const Piece> pieces) {
  ImageLoad load;
  for (const Piece& piece : pieces) load.add(piece.images);
  return load;
}

// Faults on small pages would take several times as long as writing the values.
void reserve_in_huge_pages(std::vector<float>& values, size_t count) {
  values.reserve(count);
  void* start = values.data();
  size_t bytes = count * sizeof(float);
  if (std::align(kPage, kPage, start, bytes) != nullptr) madvise(start, round_down(bytes, kPage), MADV_HUGEPAGE);
}

void append(const Piece& piece, Sample& sample) {
  std::vector<int32_t> ids(piece.length + (piece.continues ? 1 : 0));
  std::vector<int32_t> targets(piece.length + 1, kNoLabel);
  piece.corpus->read(piece.row, piece.start, ids, targets);
  sample.ids.insert(sample.ids.end(), ids.begin(), ids.begin() + piece.length);
  sample.labels.insert(sample.labels.end(), targets.begin() + 1, targets.end());
  sample.lengths.push_back(piece.length);
  piece.corpus->read_images(piece.row, sample);
  sample.row = piece.corpus->json(piece.row);
  piece.corpus->finish(piece.row, sample);
}

class RowSamples final : public Samples {
 public:
  RowSamples(std::vector<Selection> rows, const Recipe::Dataset& dataset, const DataContext& context)
      : selections_(std::move(rows)),
        capacity_(static_cast<int32_t>(dataset.seq_length)),
        patch_width_(context.images ? context.images->patch_width : 0),
        packing_(dataset.packing),
        drops_(dataset.too_long == "drop"),
        seed_(dataset.shuffle ? std::optional(context.seed) : std::nullopt) {
    for (const Selection& selection : selections_) row_starts_.push_back(row_starts_.back() + selection.count);
    const int64_t blocks = (row_count() + kBlockRows - 1) / kBlockRows;
    for (int64_t i = 1; i <= blocks; ++i) block_starts_.push_back(row_count() * i / blocks);
    if (packing_ && !seed_) end_blocks_with_packs();

    block_samples_.resize(blocks);
    std::mutex mutex;
    parallel_for(blocks, context.threads, [&](size_t number, int) {
      throw_if_interrupted();
      const Block block = plan(static_cast<int64_t>(number));
      const std::lock_guard lock(mutex);
      block_samples_[number] = block.samples();
      per_epoch_ += block.samples();
      tally_.add(block.tally);
    });
  }

  int64_t per_epoch() const override { return per_epoch_; }
  int64_t most_tokens() const override { return tally_.most_tokens; }
  int64_t most_documents() const override { return tally_.most_documents; }
  ImageLoad most_images() const override { return tally_.most_images; }

  Sample at(int64_t position) override {
    if (position / per_epoch_ != epoch_) begin_epoch(position / per_epoch_);
    const int64_t turn = run_holding(turn_starts_, position % per_epoch_);
    if (block_.number != block_at(turn)) block_ = plan(block_at(turn));
    const int64_t index = position % per_epoch_ - turn_starts_[turn];
    const std::span pieces = block_.sample(permuted(index, block_.samples(), epoch_seed(turn + 1)));
    Sample sample;
    reserve_in_huge_pages(sample.patches, images_of(pieces).patches * patch_width_);
    for (const Piece& piece : pieces) append(piece, sample);
    return sample;
  }

  std::string identity() const override {
    const bool any_too_long = tally_.truncated + tally_.dropped > 0;
    std::string text = fmt::format("{} {} {} {} {}", capacity_, packing_, drops_ && any_too_long, seed_.has_value(),
                                   seed_.value_or(0));
    for (const Selection& each : selections_)
      text += fmt::format(" {} {} {} {}", each.corpus->identity(), each.first, each.count, each.seed.has_value());
    return fingerprint(text);
  }

  void report(const std::string& name) const {
    const auto warn = [&](int64_t count, const std::string& what) {
      if (count > 0) log::warning("{}: {} of {} rows {}", name, count, row_count(), what);
    };
    const std::string too_long = fmt::format("are longer than dataset.seq_length {}", capacity_);
    warn(tally_.truncated, too_long + ", and are truncated");
    warn(tally_.dropped, too_long + ", and are dropped");
    warn(tally_.loss_cut_off, too_long + " and carry no loss within it, and are left out");
    warn(tally_.images_cut_off,
         too_long + " before their images end, and are left out. A lower dataset.max_pixels makes images shorter.");
    warn(tally_.without_loss, "carry no loss, and are left out");
    if (per_epoch_ == 0) fail("{} has no row to learn from", name);
    log::info("{}: rows {}{}, samples {}, tokens {}{}; samples are {:.1f}% full", name, row_count(),
              tally_.split > 0 ? fmt::format(" ({} split)", tally_.split) : "", per_epoch_, tally_.tokens,
              tally_.images > 0 ? fmt::format(", images {}", tally_.images) : "",
              100.0 * tally_.tokens / per_epoch_ / capacity_);
  }

 private:
  int64_t row_count() const { return row_starts_.back(); }

  std::optional<uint64_t> epoch_seed(int64_t use) const {
    return seed_ ? std::optional(mix(mix(*seed_, epoch_), use)) : std::nullopt;
  }

  int64_t block_at(int64_t turn) const { return permuted(turn, std::ssize(block_samples_), epoch_seed(0)); }

  void begin_epoch(int64_t epoch) {
    epoch_ = epoch;
    turn_starts_ = {0};
    for (int64_t turn = 0; turn < std::ssize(block_samples_); ++turn)
      turn_starts_.push_back(turn_starts_.back() + block_samples_[block_at(turn)]);
  }

  // Adds what the row at this place contributes.
  void cut(int64_t place, std::vector<Piece>& pieces, Tally& tally) const {
    const int64_t overall = permuted(place, row_count(), seed_);
    const int64_t which = run_holding(row_starts_, overall);
    const auto& [corpus, first, count, seed] = selections_[which];
    const int64_t index = permuted(first + overall - row_starts_[which], corpus->size(), seed);
    const Corpus::Row row = corpus->row(index);
    const auto from = [&](int64_t start) {
      return static_cast<int32_t>(std::min<int64_t>(row.length - start, capacity_));
    };
    const bool too_long = row.length > capacity_;

    if (row.first_target >= row.length) {
      ++tally.without_loss;
    } else if (row.is_plain_text) {
      tally.split += too_long ? 1 : 0;
      // A last token that would stand alone has already served as a label.
      for (int64_t start = 0; start + 1 < row.length; start += capacity_)
        pieces.push_back({corpus.get(), index, start, from(start), start + capacity_ < row.length});
    } else if (too_long && drops_) {
      ++tally.dropped;
    } else if (row.images_end > capacity_) {
      ++tally.images_cut_off;
    } else if (row.first_target >= capacity_) {
      ++tally.loss_cut_off;
    } else {
      tally.truncated += too_long ? 1 : 0;
      pieces.push_back({corpus.get(), index, 0, from(0), false, row.images});
    }
  }

  // In order, the rows that fit must share a pack even across blocks, so each block ends where a pack does.
  void end_blocks_with_packs() {
    std::vector<Piece> pieces;
    Tally ignored;
    int32_t room = 0;
    size_t next = 1;
    for (int64_t place = 0; place < row_count() && next + 1 < block_starts_.size(); ++place) {
      pieces.clear();
      cut(place, pieces, ignored);
      while (!pieces.empty() && pieces[0].length > room && block_starts_[next] <= place) block_starts_[next++] = place;
      for (const Piece& piece : pieces) room = (piece.length > room ? capacity_ : room) - piece.length;
    }
    std::fill(block_starts_.begin() + std::min(next, block_starts_.size()), block_starts_.end(), row_count());
  }

  Block plan(int64_t number) const {
    Block block{.number = number};
    std::vector<Piece> pieces;
    for (int64_t place = block_starts_[number]; place < block_starts_[number + 1]; ++place)
      cut(place, pieces, block.tally);

    std::vector<int32_t> lengths(pieces.size());
    std::ranges::transform(pieces, lengths.begin(), &Piece::length);
    std::vector<int32_t> packs(pieces.size());
    std::iota(packs.begin(), packs.end(), 0);
    if (packing_) packs = seed_ ? pack_tightly(lengths, capacity_) : pack_in_order(lengths, capacity_);

    block.starts.assign(packs.empty() ? 1 : std::ranges::max(packs) + 2, 0);
    for (const int32_t pack : packs) ++block.starts[pack + 1];
    std::partial_sum(block.starts.begin(), block.starts.end(), block.starts.begin());
    block.pieces.resize(pieces.size());
    std::vector<int32_t> next = block.starts;
    for (size_t i = 0; i < pieces.size(); ++i) block.pieces[next[packs[i]]++] = pieces[i];

    for (int64_t i = 0; i < block.samples(); ++i) {
      int64_t tokens = 0;
      for (const Piece& piece : block.sample(i)) tokens += piece.length;
      const ImageLoad load = images_of(block.sample(i));
      block.tally.add({.tokens = tokens,
                       .images = load.images,
                       .most_tokens = tokens,
                       .most_documents = std::ssize(block.sample(i)),
                       .most_images = load});
    }
    return block;
  }

  std::vector<Selection> selections_;
  int32_t capacity_;
  int64_t patch_width_;
  bool packing_;
  bool drops_;
  std::optional<uint64_t> seed_;  // none without shuffling

  std::vector<int64_t> row_starts_{0};    // of each selection
  std::vector<int64_t> block_starts_{0};  // in rows
  std::vector<int64_t> block_samples_;
  int64_t per_epoch_ = 0;
  Tally tally_;

  int64_t epoch_ = -1;
  std::vector<int64_t> turn_starts_;  // in samples, for the blocks in this epoch's order
  Block block_;
};

}  // namespace

std::unique_ptr<Samples> samples_of_rows(std::vector<Selection> rows, const Recipe::Dataset& dataset,
                                         const DataContext& context, const std::string& name) {
  auto samples = std::make_unique<RowSamples>(std::move(rows), dataset, context);
  samples->report(name);
  return samples;
}

}  // namespace mbridge::train

#include "core/train/data/blend.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/io/crc.hpp"

namespace mbridge::train {
namespace {

constexpr int kShareBits = 40;

// Two sequences, merged as a line is drawn on a grid, so any position is found without walking to it.
class Pair final : public Samples {
 public:
  Pair(std::unique_ptr<Samples> first, std::unique_ptr<Samples> second, double first_share)
      : first_(std::move(first)),
        second_(std::move(second)),
        share_(std::llround(std::ldexp(first_share, kShareBits))) {}

  int64_t per_epoch() const override { return first_->per_epoch() + second_->per_epoch(); }
  int64_t most_tokens() const override { return std::max(first_->most_tokens(), second_->most_tokens()); }
  int64_t most_documents() const override { return std::max(first_->most_documents(), second_->most_documents()); }
  ImageLoad most_images() const override { return first_->most_images().or_more(second_->most_images()); }

  Sample at(int64_t position) override {
    const int64_t taken = from_first(position);
    return from_first(position + 1) > taken ? first_->at(taken) : second_->at(position - taken);
  }

  std::string identity() const override {
    return fingerprint(fmt::format("{} {} {}", first_->identity(), second_->identity(), share_));
  }

 private:
  // How many of the first `count` samples.
  int64_t from_first(int64_t count) const {
    return static_cast<int64_t>((static_cast<__int128>(count) * share_ + (1LL << (kShareBits - 1))) >> kShareBits);
  }

  std::unique_ptr<Samples> first_;
  std::unique_ptr<Samples> second_;
  int64_t share_;
};

double weight_of(std::span<const WeightedSamples> parts) {
  double sum = 0;
  for (const WeightedSamples& part : parts) sum += part.weight;
  return sum;
}

}  // namespace

std::unique_ptr<Samples> blend(std::span<WeightedSamples> parts) {
  if (parts.size() == 1) return std::move(parts[0].samples);
  const std::span first = parts.first(parts.size() / 2);
  return std::make_unique<Pair>(blend(first), blend(parts.subspan(first.size())), weight_of(first) / weight_of(parts));
}

}  // namespace mbridge::train

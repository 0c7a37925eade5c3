#pragma once

#include "core/train/data/corpus.hpp"

namespace mbridge::train {

// Some of a corpus's rows: `count` places, from `first` on, of the order that `seed` gives them.
struct Selection {
  std::shared_ptr<const Corpus> corpus;
  int64_t first;
  int64_t count;
  std::optional<uint64_t> seed;
};

// The samples that these rows make, with each row once in an epoch. Logs what became of the rows under `name`, and
// fails if none is left.
std::unique_ptr<Samples> samples_of_rows(std::vector<Selection> rows, const Recipe::Dataset& dataset,
                                         const DataContext& context, const std::string& name);

}  // namespace mbridge::train

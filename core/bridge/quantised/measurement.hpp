#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "core/bridge/quantised/packing.hpp"

// What must be known of a weight's values before its scales can be chosen.
namespace mbridge::quantised {

// A weight to encode.
struct Target {
  Packing packing;
  const Source* values;
  size_t tensor;  // of `values`
  bool tall;      // see Packing::for_each_tile

  // Holds an earlier version of the weight, if there is one. The packing then numbers its tensors.
  const Source* original = nullptr;

  const std::string& name() const { return values->tensor(tensor).name; }
  PackedReader original_reader() const { return {*original, packing}; }

  // Whether a tile holds whole blocks, and so can choose its own scales.
  bool has_small_blocks() const { return packing.scheme().rows == 1 && packing.scheme().columns != kWholeAxis; }

  Values load(const Box& tile, const Scratch& scratch) const;
};

// By segment or by block.
struct Measurement {
  std::vector<float> peaks;
  std::vector<uint8_t> untouched;  // the values are what the original decodes to
};

// By segment. Refuses values that are not finite.
Measurement measure(const Target& target, const Box& tile, const Values& values);

// Measures whole weights ahead of their encoding: by block, or as one where blocks are small. A file's scales lie
// together, so the one thread that wants them measures a batch of weights with the help of others.
class Surveyor {
 public:
  Surveyor(const std::deque<Target>& targets, int threads) : targets_(targets), threads_(threads) {}

  std::shared_ptr<const Measurement> survey(size_t target);
  void make_no_batches() { batches_ = false; }  // before the first survey

 private:
  struct Batch {
    size_t first;
    std::vector<Measurement> results;
    size_t blocks = 0;
  };

  std::shared_ptr<const Batch> find(size_t target);
  std::shared_ptr<const Batch> run(size_t target);

  const std::deque<Target>& targets_;
  int threads_;
  bool batches_ = true;
  std::mutex running_;
  std::vector<size_t> batch_starts_;  // and the end
  std::mutex finding_;
  std::deque<std::shared_ptr<const Batch>> recent_;
  size_t recent_blocks_ = 0;
};

}  // namespace mbridge::quantised

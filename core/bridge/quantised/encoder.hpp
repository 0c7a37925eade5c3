#pragma once

#include "core/bridge/quantised/error_report.hpp"

namespace mbridge::quantised {

// Computes any box of a weight's codes or scales. They depend on the values alone, never on what was asked before.
// A block that still holds what its original decodes to keeps the original's codes and scale.
class Encoder {
 public:
  // `files` lists the tensors that the targets' packings number.
  Encoder(const Source& files, int threads) : files_(files), surveyor_(targets_, threads), errors_(targets_) {}

  // Targets of one group are fused by servers, and share their outer scale. Add all before reading any.
  size_t add(const Target& target, size_t group);

  void read_codes(size_t target, const Box& box, const Strided& out);
  void read_scales(size_t target, const Box& box, const Strided& out);
  void read_outer(size_t target, const Box& box, const Strided& out);

  void read_no_weight_ahead() { surveyor_.make_no_batches(); }

  const Target& target(size_t index) const { return targets_[index]; }
  const ErrorReport& errors() const { return errors_; }

 private:
  struct Outer {
    float value = 1;
    bool allows_keeping = true;
  };
  // By block.
  struct Choice {
    std::vector<float> scales;
    std::vector<uint8_t> kept;
  };

  Outer outer(size_t target);
  Outer choose_outer(size_t target);
  Measurement surveyed(size_t target, const Box& blocks);
  Choice choose(size_t target, const Box& blocks, Measurement measured);
  void encode(size_t target, const Box& tile, uint8_t* codes);

  const Source& files_;
  std::deque<Target> targets_;
  std::vector<size_t> group_of_;
  std::multimap<size_t, size_t> members_;
  Surveyor surveyor_;
  ErrorReport errors_;
  std::mutex outers_mutex_;
  std::map<size_t, Outer> outers_;
};

}  // namespace mbridge::quantised

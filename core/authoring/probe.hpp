#pragma once

#include "core/authoring/subject.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::authoring {

// The elements of each whole parameter, in row-major order.
using Values = std::vector<std::vector<float>>;

// Training steps in fp32 that change no weight, on one fixed batch. The weights are always drawn, and large enough for
// each to move the loss: those of a new model are so small that a wrong gradient would be lost in rounding.
class Probe {
 public:
  explicit Probe(const Subject& subject);
  Probe(const Probe&) = delete;

  // Planned, and not yet started.
  std::unique_ptr<train::Trainer> trainer(const parallel::Layout& layout, int rank, Backend* backend) const;

  // Returns the loss, and fills in this rank's share of `gradients`, which must have the sizes of `weights`.
  double step(train::Trainer& trainer, Values& gradients) const;
  double loss(train::Trainer& trainer) const;

  Values zeros() const;

  train::Job job;
  Values weights;  // what trainers load

 private:
  std::vector<graph::Batch> batches_of(const train::Trainer& trainer) const;
};

double norm_of(const std::vector<float>& values);

}  // namespace mbridge::authoring

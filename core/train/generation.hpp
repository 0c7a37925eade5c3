#pragma once

#include "core/train/inference.hpp"
#include "core/train/sampling.hpp"

namespace mbridge::train {

// Continues many prompts at once. As soon as some end, others take their places.
class Generator {
 public:
  // Neighbours with the very same prompt share the work on it.
  struct Request {
    std::span<const int32_t> prompt;
    uint64_t seed;
  };

  // Is given each new token, and says whether that request goes on.
  using Take = std::function<bool(size_t request, int32_t token)>;

  Generator(const Model& model, DType dtype, Backend& backend, const Sampling& sampling, int64_t at_once,
            int64_t longest_prompt, const Holding& holding);

  void run(std::span<const Request> requests, const Take& take);

  Predictor& predictor() { return predictor_; }

 private:
  class Session;

  graph::Task task() const;

  Sampling sampling_;
  int64_t at_once_, longest_prompt_, prompt_chunk_;
  Predictor predictor_;
};

// Continues the prompt, and hands over each token until `take` returns false.
void generate(const Model& model, DType dtype, Backend& backend, const std::vector<int32_t>& prompt,
              const Sampling& sampling, const std::function<bool(int32_t token)>& take);

}  // namespace mbridge::train

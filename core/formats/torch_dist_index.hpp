#pragma once

#include <deque>
#include <string>
#include <vector>

#include "core/formats/stored_source.hpp"

// `.metadata`, the pickle that lists every tensor chunk and object of a `torch_dist` checkpoint.
namespace mbridge::torch_dist {

struct Index {
  using Chunk = StoredSource::Chunk;  // `file` counts in `files`

  struct Tensor {
    TensorInfo info;
    std::vector<Chunk> chunks;
  };
  struct Object {
    std::string key;
    uint32_t file = 0;
    uint64_t offset = 0;
    uint64_t length = 0;
  };

  std::vector<std::string> files;
  std::deque<Tensor> tensors;
  std::deque<Object> objects;
  uint64_t optimizer_bytes = 0;  // of the state that was left out
};

enum class OptimizerState { left_out, kept };

Index read_index(const Bytes& metadata, OptimizerState optimizer = OptimizerState::left_out);
std::string write_index(const Index& index);

// Adds what another writer stored of the same checkpoint.
void merge_index(Index& whole, Index part);

}  // namespace mbridge::torch_dist

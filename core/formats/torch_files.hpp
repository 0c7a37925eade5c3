#pragma once

#include "core/formats/torch_archive.hpp"

namespace mbridge {

// The tensors of `torch.save` files, such as `pytorch_model.bin` or one rank of an older Megatron checkpoint.
class TorchFiles final : public StoredSource {
 public:
  // Returns the name to list a tensor under, given the keys that lead to it, or nothing to leave it out.
  using Naming = std::function<std::optional<std::string>(const std::string& dotted_keys)>;

  void add_file(const Path& path, const Naming& naming);

 private:
  struct Walk;
  void add_tensors(const pickle::Value& dict, const std::string& prefix, int depth, Walk& walk);
  StoredArray locate(size_t tensor, const Chunk& chunk, const Bytes& file) const override;

  std::deque<StoredArray> arrays_;  // by tensor
};

}  // namespace mbridge

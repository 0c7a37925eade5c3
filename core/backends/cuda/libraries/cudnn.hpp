#pragma once

#include "core/backends/cuda/context.hpp"

namespace mbridge::cuda {

// Attention over packed documents. Each call returns false, having queued nothing, if cuDNN has no kernel for it.
class Cudnn {
 public:
  Cudnn();
  ~Cudnn();

  static std::string version();

  bool attend(Context& context, const ops::Attention& op);
  bool attend(Context& context, const ops::AttentionBackward& op);

 private:
  class Graphs;  // keeps the frontend's headers, which are slow to compile, in one file
  std::unique_ptr<Graphs> graphs_;
};

}  // namespace mbridge::cuda

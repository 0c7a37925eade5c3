#pragma once

#include "core/formats/pickle.hpp"
#include "core/formats/stored_source.hpp"
#include "core/formats/zip.hpp"

namespace mbridge {

// What `torch.save` writes: a zip of one pickle and the storages that its tensors view.
class TorchArchive {
 public:
  struct Tensor {
    DType dtype;
    Dims shape;
    StoredArray array;  // offsets count from the archive's start
  };

  explicit TorchArchive(const Bytes& bytes);

  const pickle::Value& root() const { return document_.root(); }

  static bool is_tensor(const pickle::Value& value);
  Tensor tensor(const pickle::Value& value) const;

 private:
  const Bytes& bytes_;
  zip::Reader zip_;
  pickle::Document document_;
};

Dims to_dims(const pickle::Value& sequence);

// The archive of one dense tensor, whose data the caller streams. In a list, it is a `torch_dist` object.
zip::Writer tensor_archive(DType dtype, const Dims& shape, bool in_list = false);

// The whole archive of a pickle that holds no tensor.
std::string plain_archive(std::string_view pickled);

}  // namespace mbridge

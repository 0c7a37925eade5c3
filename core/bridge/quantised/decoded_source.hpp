#pragma once

#include <map>

#include "core/bridge/checkpoint.hpp"
#include "core/bridge/mapped_source.hpp"
#include "core/bridge/quantised/input_formats.hpp"

namespace mbridge::quantised {

// The weights of a quantised Hugging Face checkpoint as plain numbers. Matrices are [out, in], as their codes are,
// even where the model's are transposed: `mapped` and `in_model_order` make up for that.
class DecodedSource final : public Source {
 public:
  // From headers alone. Refuses codes or scales that do not fit the declaration.
  DecodedSource(std::shared_ptr<const Source> files, Declaration declared, DType dtype);

  const Source& files() const { return *files_; }
  const Declaration& declared() const { return declared_; }
  const Packing* packing(size_t tensor) const;                   // null for a tensor that is stored plain
  const std::vector<size_t>& extras() const { return extras_; }  // tensors of the files that are not weights
  std::map<std::string, size_t> weights_by_scheme() const;

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override { files_->confirm_reads(); }
  std::string origin(size_t tensor) const override { return files_->origin(stored_[tensor]); }
  std::string identity() const override;

 private:
  std::shared_ptr<const Source> files_;
  Declaration declared_;
  DType dtype_;
  std::vector<size_t> stored_;          // by tensor: itself or its codes, in the files
  std::map<size_t, Packing> packings_;  // by the number of the codes
  std::vector<size_t> extras_;
};

using Decoded = std::shared_ptr<const DecodedSource>;

// Null unless the checkpoint's folder declares a quantisation.
Decoded open_quantised(const Checkpoint& checkpoint, DType dtype);

// The other side of a mapping whose first side has the model's Hugging Face tensors.
std::shared_ptr<MappedSource> mapped(const Decoded& decoded, std::shared_ptr<const Mapping> mapping);

// The tensors as an unquantised checkpoint would hold them.
std::shared_ptr<const Source> in_model_order(const Decoded& decoded);

// Maps each tensor to itself.
std::shared_ptr<Mapping> identity_mapping(std::vector<TensorInfo> tensors);

}  // namespace mbridge::quantised

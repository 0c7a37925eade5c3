#pragma once

#include "core/bridge/quantised/encoder.hpp"

namespace mbridge::quantised {

// The tensors of a quantised checkpoint, computed from a source of plain Hugging Face tensors.
class EncodedSource final : public Source {
 public:
  // With `original`, the tensors of a quantised checkpoint, weights are restored; without, they are encoded anew.
  // `tall` says that transposed values are quickest to read in their own order.
  EncodedSource(std::shared_ptr<const Source> values, std::shared_ptr<const Source> original, bool tall, int threads);

  // These list the tensors, in order. `tensor` numbers one of the values, and `group` is the Encoder's.
  void add_plain(size_t tensor);
  void add_encoded(size_t tensor, const Encoding& encoding, size_t group);
  void add_restored(size_t tensor, const Packing& packing, size_t group);
  void add_extra(size_t original_tensor);

  const ErrorReport& errors() const { return encoder_.errors(); }

  // The tensor of the values that one is made from. It must not be an extra.
  size_t value_of(size_t tensor) const;
  bool is_plain(size_t tensor) const { return parts_[tensor].role == Role::plain; }

  // From now on a read needs no other tensor of the values, unless the format has an outer scale.
  void read_no_weight_ahead() const { encoder_.read_no_weight_ahead(); }

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override;
  std::string origin(size_t tensor) const override;
  std::string identity() const override;

 private:
  enum class Role : uint8_t { plain, extra, codes, scales, outer };
  struct Part {
    Role role;
    size_t index;  // of a tensor of the values, one of the original, or a target
  };

  void add_part(TensorInfo info, Part part);
  void add_target(size_t tensor, const Packing& packing, const std::array<TensorInfo, 3>& parts, size_t group);

  std::shared_ptr<const Source> values_;
  std::shared_ptr<const Source> original_;
  bool tall_;
  std::vector<Part> parts_;
  mutable Encoder encoder_;
};

}  // namespace mbridge::quantised

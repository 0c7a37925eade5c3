#pragma once

#include "core/graph/device/backend.hpp"

// Each op as its plain formula, in double precision on the host. Every other back end is checked against these.
namespace mbridge::reference {

std::unique_ptr<Backend> make_backend();

// One element of a tensor in host memory, whatever its dtype.
class Element {
 public:
  Element(const Tensor& tensor, int64_t row, int64_t head, int64_t column);
  Element(const Element&) = default;

  operator double() const;
  Element& operator=(double value);
  Element& operator=(const Element& other) = delete;
  Element& operator+=(double value) { return *this = *this + value; }

 private:
  void* address_;
  DType dtype_;
};

inline Element at(const Tensor& tensor, int64_t row, int64_t head, int64_t column) {
  return {tensor, row, head, column};
}
inline Element at(const Tensor& matrix, int64_t row, int64_t column) { return {matrix, row, 0, column}; }
inline Element at(const Tensor& vector, int64_t index) { return {vector, 0, 0, index}; }

}  // namespace mbridge::reference

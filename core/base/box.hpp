#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

namespace mbridge {

constexpr int kMaxRank = 6;
constexpr int64_t kMaxElements = int64_t{1} << 48;

// A shape, a position or strides. It never allocates: a large model has hundreds of thousands of them.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values);
  static Dims filled(int rank, int64_t value);

  int rank() const { return rank_; }
  int64_t& operator[](int axis) { return values_[axis]; }
  int64_t operator[](int axis) const { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  int64_t back() const { return values_[rank_ - 1]; }

  void push_back(int64_t value);
  Dims with_leading(int64_t value) const;
  Dims without_leading() const;

  auto operator<=>(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

// Fails on a negative size, or past kMaxElements, so that arithmetic on a counted shape cannot overflow.
int64_t element_count(const Dims& shape);
Dims dense_strides(const Dims& shape);
int64_t dot(const Dims& position, const Dims& strides);
std::string to_string(const Dims& dims);

struct Box {
  Dims offset;
  Dims size;

  static Box whole(const Dims& shape) { return {Dims::filled(shape.rank(), 0), shape}; }
  bool operator==(const Box&) const = default;
};

bool overlaps(const Box& a, const Box& b);
Box intersection(const Box& a, const Box& b);  // of boxes that overlap
bool lies_within(const Box& box, const Dims& shape);
Dims difference(const Dims& a, const Dims& b);

// Covers elements [first, last) of a box, counted in row-major order, with a few boxes that are each one run of them.
void for_each_run(const Box& box, int64_t first, int64_t last, const std::function<void(const Box&)>& visit);

// Covers a box, in row-major order, with tiles of at most `limit` elements.
void for_each_tile(const Box& box, int64_t limit, const std::function<void(const Box&)>& visit);

// Calls `visit(position)` for each position of the first `axes` axes of a shape with no empty axis.
template <class Visit>
void for_each_position(const Dims& shape, int axes, Visit visit) {
  Dims position = Dims::filled(shape.rank(), 0);
  for (int axis = 0; axis >= 0;) {
    visit(position);
    for (axis = axes - 1; axis >= 0 && ++position[axis] == shape[axis]; --axis) position[axis] = 0;
  }
}

}  // namespace mbridge

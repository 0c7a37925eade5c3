#pragma once

#include "job.hpp"

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

namespace delta_rule {

// Some columns of a matrix M that changes by outer products. A GPU thread has one, and a CPU's a few vectors of them.
// x and r have an entry for each row, and w and the results one for each of these columns.
template <class Vector, int kVectors>
class Tile {
 public:
  static constexpr int kLanes = kVectors * sizeof(Vector) / sizeof(float);

  MB_INLINE explicit Tile(int rows) : rows_(rows) { clear(); }

  MB_INLINE void clear() {
    for (int i = 0; i < rows_; ++i) m_[i] = {};
  }
  MB_INLINE void get(int row, float* to) const { memcpy(to, &m_[row], sizeof(Row)); }
  MB_INLINE void set(int row, const float* from) { memcpy(&m_[row], from, sizeof(Row)); }

  // M = decay M + x w^T, and then M^T r1 and M^T r2.
  MB_INLINE void write_and_read_twice(float decay, const float* x, const float* w, const float* r1, float* out1,
                                      const float* r2, float* out2) {
    Row written, first{}, second{};
    written.load(w);
    for (int i = 0; i < rows_; ++i) {
      const float key = x[i], a = r1[i], b = r2[i];
      UNROLLED
      for (int n = 0; n < kVectors; ++n) {
        const Vector now = m_[i].parts[n] = decay * m_[i].parts[n] + key * written.parts[n];
        first.parts[n] += a * now;
        second.parts[n] += b * now;
      }
    }
    first.store(out1);
    second.store(out2);
  }

  // M = decay M + x1 w1^T + x2 w2^T, and then M^T r.
  MB_INLINE void write_twice_and_read(float decay, const float* x1, const float* w1, const float* x2, const float* w2,
                                      const float* r, float* out) {
    Row first, second, total{};
    first.load(w1);
    second.load(w2);
    for (int i = 0; i < rows_; ++i) {
      const float a = x1[i], b = x2[i], key = r[i];
      UNROLLED
      for (int n = 0; n < kVectors; ++n) {
        const Vector now = m_[i].parts[n] = decay * m_[i].parts[n] + a * first.parts[n] + b * second.parts[n];
        total.parts[n] += key * now;
      }
    }
    total.store(out);
  }

 private:
  // It moves by parts, so that each stays in a register.
  struct Row {
    Vector parts[kVectors];

    MB_INLINE void load(const float* from) {
      UNROLLED
      for (int n = 0; n < kVectors; ++n) memcpy(&parts[n], from + n * (kLanes / kVectors), sizeof(Vector));
    }
    MB_INLINE void store(float* to) const {
      UNROLLED
      for (int n = 0; n < kVectors; ++n) memcpy(to + n * (kLanes / kVectors), &parts[n], sizeof(Vector));
    }
  };

  int rows_;
  Row m_[kWidestHead];
};

}  // namespace delta_rule

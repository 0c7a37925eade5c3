// MXFP8 and NVFP4. Scales follow the rules that checkpoints do.
#include <bit>

#include "core/backends/reference/formulas.hpp"
#include "core/precision/block_schemes.hpp"

namespace mbridge::reference {
namespace {

using Matrix = std::vector<std::vector<float>>;

bool is_nvfp4(const ops::Microscaled& matrix) { return matrix.format == ops::MicroFormat::nvfp4; }
BlockScheme scheme_of(const ops::Microscaled& matrix) { return is_nvfp4(matrix) ? kNvfp4 : kMxfp8; }

// Sylvester's Hadamard matrix is -1 where the row and the column share an odd number of bits.
std::vector<float> rotated(const std::vector<float>& row, DType dtype) {
  std::vector<float> result;
  for (size_t column = 0; column < row.size(); ++column) {
    const size_t j = column % 16;
    const auto value = static_cast<float>(sum(16, [&](int64_t i) {
      const double hadamard = std::popcount(i & j) % 2 == 0 ? 0.25 : -0.25;
      return ops::rotation_sign(static_cast<int>(i)) * hadamard * row[column - j + i];
    }));
    result.push_back(dtype == DType::f32 ? value : float(BFloat16::from(value)));
  }
  return result;
}

// A NaN comes out on top.
float amax_of(const Matrix& x, int64_t top, int64_t rows, int64_t left, int64_t width) {
  float amax = 0;
  for (int64_t r = top; r < std::min(top + rows, std::ssize(x)); ++r) {
    for (int64_t c = left; c < left + width; ++c) {
      if (std::isnan(x[r][c])) return NAN;
      amax = std::max(amax, std::abs(x[r][c]));
    }
  }
  return amax;
}

void encode(const ops::Microscale& op, bool transposed) {
  const ops::Microscaled& out = transposed ? op.transposed : op.out;
  if (out.codes.count() == 0) return;
  const BlockScheme scheme = scheme_of(out);
  const int64_t rows = out.codes.rows, size = scheme.columns, width = out.scales.width * size;
  Matrix x(rows, std::vector<float>(width));
  for_each(op.x, [&](int64_t r, int64_t, int64_t c) {
    (transposed ? x[c][r] : x[r][c]) = static_cast<float>(at(op.x, r, c));
  });
  if (transposed && op.rotate) {
    for (auto& row : x) row = rotated(row, op.x.dtype);
  }
  const float outer = is_nvfp4(out) ? scheme.outer_scale(amax_of(x, 0, rows, 0, width)) : 1;
  if (is_nvfp4(out)) at(out.outer_scale, 0) = outer;
  const int64_t height = op.square_blocks ? size : 1;
  for_each(out.scales, [&](int64_t r, int64_t, int64_t block) {
    const float stored = scheme.block_scale(amax_of(x, r - r % height, height, block * size, size), outer);
    at(out.scales, r, block) = stored;
    const auto scaled = [&](int64_t c) { return x[r][c] / scheme.effective_scale(stored, outer); };
    const auto nibble = [&](int64_t c) {
      if (!op.seed) return E2M1::saturate(scaled(c)).bits;
      return E2M1::stochastic(scaled(c), ops::rounding_noise(*op.seed, transposed, r * width + c)).bits;
    };
    for (int64_t c = block * size; c < (block + 1) * size; ++c) {
      if (!is_nvfp4(out)) {
        at(out.codes, r, c) = scaled(c);
      } else if (c % 2 == 0) {
        at(out.codes, r, c / 2) = nibble(c) + 16 * nibble(c + 1);
      }
    }
  });
}

double value_of(const ops::Microscaled& matrix, int64_t row, int64_t column) {
  const double scale = at(matrix.scales, row, column / scheme_of(matrix).columns);
  if (!is_nvfp4(matrix)) return at(matrix.codes, row, column) * scale;
  const uint8_t pair = *matrix.codes.at<uint8_t>(row, 0, column / 2);
  const E2M1 code{static_cast<uint8_t>(column % 2 == 0 ? pair % 16 : pair / 16)};
  return float(code) * scale / at(matrix.outer_scale, 0);
}

}  // namespace

void compute(const ops::Microscale& op) {
  encode(op, false);
  encode(op, true);
}

void compute(const ops::MicroscaledProduct& op) {
  const int64_t depth = op.a.scales.width * scheme_of(op.a).columns;
  for_each(op.out, [&](int64_t m, int64_t, int64_t n) {
    const double dot = sum(depth, [&](int64_t k) { return value_of(op.a, m, k) * value_of(op.b, n, k); });
    at(op.out, m, n) = dot + (op.bias ? at(op.bias, n) : 0.0) + (op.accumulate ? at(op.out, m, n) : 0.0);
  });
}

}  // namespace mbridge::reference

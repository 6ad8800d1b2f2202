// The one register-tiled matrix product that the chunked kernels are built on.
#pragma once

#include <type_traits>

#include "core/matrix.h"

namespace lengthwise {

// The left factor of a product is read one element at a time, so transposing it costs nothing.
struct Transposed {
  Matrix matrix;
};
// A square matrix that holds zeros above its diagonal, and its transpose. Most are skipped.
struct Lower : Matrix {};
struct LowerTransposed : Transposed {};

inline float element(Matrix a, Index i, Index j) { return a[i][j]; }
inline float element(Transposed a, Index i, Index j) { return a.matrix[j][i]; }

// What a product is added to. It joins after the sum over the depth, so a large running total is
// rounded once per product and not once per term.
struct Nothing {
  Vec operator()(Vec x, Index, Index) const { return x; }
};
struct Plus {
  Matrix base;
  Vec operator()(Vec x, Index i, Index j) const { return x + load(base[i] + j); }
};
struct PlusScaledRows {
  Matrix base;
  const float* factors;
  Vec operator()(Vec x, Index i, Index j) const { return x + factors[i] * load(base[i] + j); }
};
struct PlusScaledColumns {
  Matrix base;
  const float* factors;
  Vec operator()(Vec x, Index i, Index j) const {
    return x + load(factors + j) * load(base[i] + j);
  }
};

// out is rows × columns, a is rows × depth and b is depth × columns.
struct Sizes {
  Index rows, columns, depth;
};

namespace detail {

template <int Rows, int Vectors, class Left, class Base>
[[gnu::always_inline]] inline void tile(Matrix out, Left a, Matrix b, Index row, Index column,
                                        Index depth, Base base) {
  Index p = std::is_same_v<Left, LowerTransposed> ? row : 0;
  if constexpr (std::is_same_v<Left, Lower>) depth = row + Rows;
  Vec total[Rows][Vectors] = {};
  if (p >= depth) __builtin_unreachable();
#pragma GCC unroll 2
  for (; p < depth; ++p) {
    Vec right[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) right[j] = load(b[p] + column + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      const Vec left = splat(element(a, row + i, p));
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) total[i][j] += left * right[j];
    }
  }
  // All loads come before all stores, which might overwrite them for all the compiler knows.
#pragma GCC unroll 32
  for (int e = 0; e < Rows * Vectors; ++e) {
    Vec& x = total[e / Vectors][e % Vectors];
    x = base(x, row + e / Vectors, column + e % Vectors * kLanes);
  }
#pragma GCC unroll 32
  for (int e = 0; e < Rows * Vectors; ++e) {
    store(out[row + e / Vectors] + column + e % Vectors * kLanes, total[e / Vectors][e % Vectors]);
  }
}

// Covers the columns from `column` on with strips of Vectors vectors, then with narrower ones.
template <int Vectors, class Left, class Base>
[[gnu::always_inline]] inline void strips(Matrix out, Left a, Matrix b, Sizes n, Index column,
                                          Base base) {
  // As many rows as leave registers for the operands; SSE needs one more for want of an FMA.
  constexpr int kTall = kRegisters == 32 ? std::min(16 / Vectors, 8) : kLanes == 8 ? 6 : 4;
  // Where that does not divide the rows, the last tiles each give one up.
  const Index tall_rows = n.rows - (kTall - n.rows % kTall) % kTall * (kTall - 1);
  PrefetchQueue& queue = PrefetchQueue::own();
  // AVX-512's tiles are larger and fewer, so the shallow ones each have to fetch more.
  const int pieces = n.depth >= 128 ? 6 : (n.depth > 16 ? 3 : 2) * (kLanes == 16 ? 2 : 1);
  for (; column + Vectors * kLanes <= n.columns; column += Vectors * kLanes) {
    Index row = 0;
    for (; row < tall_rows; row += kTall) {
      queue.fetch(pieces);
      tile<kTall, Vectors>(out, a, b, row, column, n.depth, base);
    }
    for (; kLine % kTall && row < n.rows; row += kTall - 1) {
      queue.fetch(pieces);
      tile<kTall - 1, Vectors>(out, a, b, row, column, n.depth, base);
    }
  }
  if constexpr (Vectors * kLanes > kLine) strips<Vectors / 2>(out, a, b, n, column, base);
}

template <int Vectors, class Left>
inline void row_strips(Matrix out, Left a, Matrix b, Index columns, Index depth, Index column) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
    tile<1, Vectors>(out, a, b, 0, column, depth, Plus{out});
  }
  if constexpr (Vectors * kLanes > kLine)
    row_strips<Vectors / 2>(out, a, b, columns, depth, column);
}

}  // namespace detail

// out = base + a b, for rows and columns that are multiples of kLine and a depth of at least 1.
template <class Left, class Base = Nothing>
[[gnu::noinline]] void product(Matrix out, Left a, Matrix b, Sizes n, Base base = {}) {
  detail::strips<kRegisters / 8>(out, a, b, n, 0, base);
}

// out[0] += (the first row of a) b
template <class Left>
inline void add_row_product(Matrix out, Left a, Matrix b, Index columns, Index depth) {
  detail::row_strips<8>(out, a, b, columns, depth, 0);
}

}  // namespace lengthwise

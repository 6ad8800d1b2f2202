// Working matrices and the one register-tiled product that every kernel is built on.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "simd.h"

namespace lengthwise {

// A view of fp32 rows. m[i] is row i.
struct Matrix {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from_row(Index row) const { return {(*this)[row], stride}; }
};

// A matrix that owns its memory and starts as zeros. Rows are an odd number of cache lines apart,
// so a column spreads over all the cache's sets.
class Buffer : public Matrix {
 public:
  Buffer(Index rows, Index columns)
      : Matrix{nullptr, (ceil_div(columns, kLine) | 1) * kLine},
        size_(rows * stride),
        memory_(static_cast<float*>(::operator new(size_ * sizeof(float), kAlignment))) {
    data = memory_.get();
    clear();
  }

  void clear() { std::fill_n(data, size_, 0.f); }

 private:
  static constexpr std::align_val_t kAlignment{kLine * sizeof(float)};
  struct Free {
    void operator()(float* memory) const { ::operator delete(memory, kAlignment); }
  };
  Index size_;
  std::unique_ptr<float, Free> memory_;
};

// The left factor of a product is read one element at a time, so transposing it costs nothing.
struct Transposed {
  Matrix matrix;
};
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

// out is rows × columns, a is rows × depth and b is depth × columns.
struct Sizes {
  Index rows, columns, depth;
};

namespace detail {

template <int Rows, int Vectors, class Left, class Base>
[[gnu::always_inline]] inline void tile(Matrix out, Left a, Matrix b, Index row, Index column,
                                        Index depth, Base base) {
  Vec total[Rows][Vectors] = {};
#pragma GCC unroll 2
  for (Index p = 0; p < depth; ++p) {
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
#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      const Index at = column + j * kLanes;
      store(out[row + i] + at, base(total[i][j], row + i, at));
    }
  }
}

// Covers the columns from `column` on with strips of Vectors vectors, then with narrower ones.
template <int Vectors, class Left, class Base>
inline void strips(Matrix out, Left a, Matrix b, Sizes n, Index column, Base base) {
  // As many rows as leave registers for the operands; SSE needs one more for want of an FMA.
  constexpr int kTall = kRegisters == 32 ? std::min(16 / Vectors, 8) : kLanes == 8 ? 6 : 4;
  for (; column + Vectors * kLanes <= n.columns; column += Vectors * kLanes) {
    Index row = 0;
    for (Index left = n.rows; left >= kTall && left != kTall + 2; left -= kTall, row += kTall) {
      tile<kTall, Vectors>(out, a, b, row, column, n.depth, base);
    }
    for (; row < n.rows; row += 4) tile<4, Vectors>(out, a, b, row, column, n.depth, base);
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

// out = base + a b, for rows and columns that are multiples of kLine.
template <class Left, class Base = Nothing>
[[gnu::noinline]] void product(Matrix out, Left a, Matrix b, Sizes n, Base base = {}) {
  detail::strips<kRegisters / 8>(out, a, b, n, 0, base);
}

// out[0] += (the first row of a) b
template <class Left>
inline void add_row_product(Matrix out, Left a, Matrix b, Index columns, Index depth) {
  detail::row_strips<8>(out, a, b, columns, depth, 0);
}

// out = inᵀ, where in is rows × columns.
inline void transpose(Matrix out, Matrix in, Index rows, Index columns) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) block[r] = load(in[i + r] + j);
      transpose(block);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) store(out[j + r] + i, block[r]);
    }
  }
}

}  // namespace lengthwise

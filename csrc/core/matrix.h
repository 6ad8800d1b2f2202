// The fp32 matrices that the kernels work on.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "core/paging.h"

namespace lengthwise {

// A view of fp32 rows. m[i] is row i.
struct Matrix {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from_row(Index row) const { return {(*this)[row], stride}; }
  Matrix from_column(Index column) const { return {data + column, stride}; }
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
    advise_huge_pages(data, size_ * sizeof(float));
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

// out[i] = a[i] · b[i], for a multiple of kLanes rows of n floats.
inline void row_dots(float* out, Matrix a, Matrix b, Index rows, Index n) {
  for (Index i = 0; i < rows; i += kLanes) {
    Vec totals[kLanes] = {};
    for (Index c = 0; c < n; c += kLanes) {
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) totals[r] += load(a[i + r] + c) * load(b[i + r] + c);
    }
    store(out + i, sums(totals));
  }
}

// out[c] += Σᵢ a[i][c] b[i][c], for a multiple of 4 rows. It reads them in the order of memory.
inline void add_column_dots(float* out, Matrix a, Matrix b, Index rows, Index n) {
  for (Index i = 0; i < rows; i += 4) {
    for (Index c = 0; c < n; c += kLanes) {
      Vec total = load(out + c);
      for (int r = 0; r < 4; ++r) total += load(a[i + r] + c) * load(b[i + r] + c);
      store(out + c, total);
    }
  }
}

// The transpose of the square of kLanes rows whose first element is in[row][column].
[[gnu::always_inline]] inline void load_transposed(Vec (&block)[kLanes], Matrix in, Index row,
                                                   Index column) {
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) block[r] = load(in[row + r] + column);
  transpose(block);
}

// out = inᵀ, where in is rows × columns.
inline void transpose(Matrix out, Matrix in, Index rows, Index columns) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      Vec block[kLanes];
      load_transposed(block, in, i, j);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) store(out[j + r] + i, block[r]);
    }
  }
}

// out += in + inᵀ, where both are n × n.
inline void add_symmetrized(Matrix out, Matrix in, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    for (Index j = 0; j < n; j += kLanes) {
      Vec block[kLanes];
      load_transposed(block, in, j, i);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        store(out[i + r] + j, load(out[i + r] + j) + (load(in[i + r] + j) + block[r]));
      }
    }
  }
}

}  // namespace lengthwise

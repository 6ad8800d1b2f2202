// The caller's arrays: any strides, fp32 or bf16. Kernels copy rows in and out through these views.
#pragma once

#include <algorithm>

#include "core/simd.h"

namespace lengthwise {

struct Bfloat16 {
  std::uint16_t bits;

  explicit Bfloat16(float x) {
    std::uint32_t word;
    std::memcpy(&word, &x, sizeof word);
    const std::uint32_t nearest_even = word + 0x7fff + (word >> 16 & 1);
    bits = x != x ? 0x7fc0 : nearest_even >> 16;
  }
  explicit operator float() const {
    const std::uint32_t word = std::uint32_t{bits} << 16;
    float x;
    std::memcpy(&x, &word, sizeof x);
    return x;
  }
};

namespace detail {

template <class To, class From>
inline void convert(To* __restrict to, Index to_stride, const From* __restrict from,
                    Index from_stride, Index n) {
  if (to_stride != 1 || from_stride != 1) {
    for (Index i = 0; i < n; ++i) to[i * to_stride] = To(from[i * from_stride]);
    return;
  }
  for (Index i = 0; i < n; ++i) to[i] = To(from[i]);
}

}  // namespace detail

// The last axis of a tensor.
struct Row {
  char* data;
  Index stride;
  bool bf16;

  Index item_size() const { return bf16 ? sizeof(Bfloat16) : sizeof(float); }
  float* floats() const { return reinterpret_cast<float*>(data); }

  // Whether n elements are whole lines of floats, which a kernel may use where they lie.
  bool plain(Index n) const { return !bf16 && stride == 1 && n % kLine == 0; }

  // Reads n elements, and pads them with zeros to a whole line.
  void read(float* to, Index n) const {
    if (plain(n)) return copy(to, floats(), n);
    if (bf16) {
      detail::convert(to, 1, reinterpret_cast<Bfloat16*>(data), stride, n);
    } else {
      detail::convert(to, 1, floats(), stride, n);
    }
    std::fill(to + n, to + padded(n), 0.f);
  }

  void write(const float* from, Index n) const {
    if (plain(n)) return copy(floats(), from, n);
    if (bf16) {
      detail::convert(reinterpret_cast<Bfloat16*>(data), stride, from, 1, n);
    } else {
      detail::convert(floats(), stride, from, 1, n);
    }
  }

  // The row as padded floats: itself if it is plain, and else a copy in `spare`.
  const float* borrow(float* spare, Index n) const {
    if (plain(n)) return floats();
    read(spare, n);
    return spare;
  }

  // Lets `compute` write n padded floats, straight into the row if it is plain.
  template <class Compute>
  void fill(float* spare, Index n, Compute compute) const {
    compute(plain(n) ? floats() : spare);
    if (!plain(n)) write(spare, n);
  }

  float get() const { return bf16 ? float(*reinterpret_cast<Bfloat16*>(data)) : *floats(); }
  void set(float x) const {
    if (bf16) {
      *reinterpret_cast<Bfloat16*>(data) = Bfloat16(x);
    } else {
      *floats() = x;
    }
  }
};

// Up to four axes. Missing trailing axes have stride 0, and an absent tensor is false.
struct Tensor {
  char* data = nullptr;
  Index strides[4] = {};
  bool bf16 = false;

  explicit operator bool() const { return data != nullptr; }

  Row operator()(Index a, Index b = 0, Index c = 0, Index d = 0) const {
    const Index offset = a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
    return {data + offset * (bf16 ? 2 : 4), strides[3], bf16};
  }
};

}  // namespace lengthwise

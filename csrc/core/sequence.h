// Sequences as the kernels walk them. Masks and packing end here: a chunk holds only real tokens
// of one sequence, so a masked token is never read, whatever it contains.
#pragma once

#include <optional>
#include <vector>

#include "core/matrix.h"
#include "core/tensor.h"

namespace lengthwise {

// On a CPU the state stays in cache, so a longer chunk would only add quadratic work.
constexpr int kChunk = 16;

// Up to kChunk consecutive real tokens.
struct Tokens {
  Index batch;
  int count;
  Index positions[kChunk];

  // Copies n columns of one head into `to`, with zero rows after the last token.
  void read(Matrix to, const Tensor& from, Index head, Index n, Index column = 0) const {
    const Row first = from(batch, 0, head, column);
    if (first.plain(n)) {
      for (int i = 0; i < count; ++i) copy(to[i], first.floats() + offset(from, i), n);
    } else {
      for (int i = 0; i < count; ++i) from(batch, positions[i], head, column).read(to[i], n);
    }
    for (int i = count; i < kChunk; ++i) std::fill_n(to[i], padded(n), 0.f);
  }

  void write(const Tensor& to, Matrix from, Index head, Index n, Index column = 0) const {
    const Row first = to(batch, 0, head, column);
    if (first.plain(n)) {
      for (int i = 0; i < count; ++i) copy(first.floats() + offset(to, i), from[i], n);
    } else {
      for (int i = 0; i < count; ++i) to(batch, positions[i], head, column).write(from[i], n);
    }
  }

  // The same columns where they lie, if they are a whole chunk of evenly spaced rows of floats.
  std::optional<Matrix> in_place(const Tensor& tensor, Index head, Index n, Index column) const {
    const Row first = tensor(batch, positions[0], head, column);
    const bool whole = count == kChunk && positions[kChunk - 1] - positions[0] == kChunk - 1;
    if (!whole || !first.plain(n)) return std::nullopt;
    return Matrix{first.floats(), tensor.strides[1]};
  }

  void read_scalars(float* to, const Tensor& from, Index head) const {
    for (int i = 0; i < kChunk; ++i)
      to[i] = i < count ? from(batch, positions[i], head).get() : 0.f;
  }

  void write_scalars(const Tensor& to, const float* from, Index head) const {
    for (int i = 0; i < count; ++i) to(batch, positions[i], head).set(from[i]);
  }

  // Has the coming products fetch what `read` or `write` will touch.
  void prefetch(const Tensor& from, Index head, Index n, Index column = 0) const {
    if (!from || (n > 1 && from.strides[3] != 1)) return;
    const Row first = from(batch, 0, head, column);
    const Index size = first.item_size();
    PrefetchQueue& queue = PrefetchQueue::own();
    for (int i = 0; i < count; ++i) queue.add(first.data + offset(from, i) * size, n * size);
  }

  Index offset(const Tensor& tensor, int i) const { return positions[i] * tensor.strides[1]; }
};

struct Sequence {
  Index batch, begin, end;
  std::optional<std::vector<Index>> unmasked;  // the positions of the real tokens, under a mask

  Index length() const { return unmasked ? Index(unmasked->size()) : end - begin; }
  Index position(Index token) const { return unmasked ? (*unmasked)[token] : begin + token; }
  Index chunks() const { return ceil_div(length(), kChunk); }

  // Past the end, a chunk is empty.
  Tokens chunk(Index index) const {
    const Index first = index * kChunk;
    Tokens tokens{batch, int(std::clamp<Index>(length() - first, 0, kChunk)), {}};
    for (int i = 0; i < tokens.count; ++i) tokens.positions[i] = position(first + i);
    return tokens;
  }
};

}  // namespace lengthwise

// A chunk's matrices when a head has one decay: D and γ are scalars that scale plain products.
#include <cmath>

#include "recurrence_chunk.h"

namespace lengthwise {

void prepare_head_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t) {
  const Index K = chunk.K;
  float g[kChunk];
  chunk.tokens.read_scalars(g, args.g, head);

  // γ carries the state across all chunks, so its rounding must not add up: it is a double.
  double gamma = 1;
  float since[kChunk] = {};  // D_ij for the current i, and zero for j > i
  for (int i = 0; i < kChunk; ++i) {
    const double decay = std::exp(double{g[i]});
    gamma *= decay;
    scale(since, float(decay), since, kChunk);
    if (chunk.delta) scale(chunk.decays[kChunk + i], -1.f, since, kChunk);
    since[i] = 1.f;
    scale(chunk.decays[i], args.scale, since, kChunk);
    chunk.read_factors[i] = args.scale * float(gamma);
    chunk.read_factors[kChunk + i] = -float(gamma);
  }
  std::copy_n(since, kChunk, chunk.write_factors);
  std::fill_n(chunk.carry[0], K, float(gamma));

  transpose(keys_t, chunk.keys(), kChunk, K);
  product(chunk.scores, Matrix(chunk.inputs), keys_t, {chunk.stacked, kChunk, K});
  for (Index i = 0; i < chunk.stacked; ++i) {
    for (int j = 0; j < kChunk; ++j) chunk.scores[i][j] *= chunk.decays[i][j];
    scale(chunk.reads[i], chunk.read_factors[i], chunk.inputs[i], K);
  }
  for (int j = 0; j < kChunk; ++j) scale(chunk.writes[j], since[j], chunk.keys()[j], K);
}

void differentiate_head_decay(const Chunk& chunk, ChunkGradients& d, Matrix d_writes,
                              Matrix d_inputs, float* dg) {
  const Index K = chunk.K;

  // The gradient of g_m sums the terms whose decay includes token m: the carried state, reads at
  // i >= m, scores with j < m <= i, and writes at j < m. No term is added and later subtracted.
  float reads = dot(d.carry[0], chunk.carry[0], K), pairs[kChunk] = {};
  for (int m = kChunk - 1; m >= 0; --m) {
    for (Index row = m; row < chunk.stacked; row += kChunk) {
      reads += dot(d_inputs[row], chunk.reads[row], K);
      for (int j = 0; j < kChunk; ++j) pairs[j] += d.scores[row][j] * chunk.scores[row][j];
    }
    dg[m] = reads;
    for (int j = 0; j < m; ++j) dg[m] += pairs[j];
  }
  float writes = 0;
  for (int m = 1; m < kChunk; ++m) {
    writes += dot(d_writes[m - 1], chunk.writes[m - 1], K);
    dg[m] += writes;
  }

  const Matrix d_dots = d.scores, dk = d_inputs.from_row(kChunk);
  for (Index i = 0; i < chunk.stacked; ++i) {
    for (int j = 0; j < kChunk; ++j) d_dots[i][j] *= chunk.decays[i][j];
  }
  product(d_inputs, d_dots, chunk.keys(), {chunk.stacked, K, kChunk},
          PlusScaledRows{d_inputs, chunk.read_factors});
  product(chunk.delta ? d_writes : dk, Transposed{d_dots}, chunk.inputs, {kChunk, K, chunk.stacked},
          PlusScaledRows{d_writes, chunk.write_factors});
  if (chunk.delta) {
    for (int j = 0; j < kChunk; ++j) add(dk[j], 1.f, d_writes[j], K);
  }
}

}  // namespace lengthwise

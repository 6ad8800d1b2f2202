// A chunk's matrices when a head has one decay: D and γ are scalars that scale plain products.
#include <cmath>

#include "recurrence/chunk.h"

namespace lengthwise {
namespace {

void prepare_decays(Chunk& chunk, const Recurrence& args, Index head) {
  float g[kChunk], decay[kChunk];
  chunk.tokens.read_scalars(g, args.g, head);
  for (int c = 0; c < kChunk; c += kLanes) store(decay + c, exp(load(g + c)));

  for (int c = 0; c < kChunk; c += kLanes) {
    Vec since{};  // D_ij for the current i, and zero for j > i
    for (int i = 0; i < kChunk; ++i) {
      since *= decay[i];
      if (chunk.delta) store(chunk.decays[kChunk + i] + c, -since);
      since = lanes_from(c) == i ? splat(1.f) : since;
      store(chunk.decays[i] + c, args.scale * since);
    }
    store(chunk.to_end + c, since);
  }

  // The carry takes the state across all chunks, so its rounding must not add up: sum in a double.
  double log_carry = 0;
  float gamma = 1;
  for (int i = 0; i < kChunk; ++i) {
    log_carry += g[i];
    gamma *= decay[i];
    chunk.read_factors[i] = args.scale * gamma;
    chunk.read_factors[kChunk + i] = -gamma;
  }
  std::fill_n(chunk.carry[0], chunk.K, float(std::exp(log_carry)));
}

}  // namespace

void prepare_head_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t) {
  const Index K = chunk.K;
  prepare_decays(chunk, args, head);
  transpose(keys_t, chunk.keys(), kChunk, K);
  product(chunk.pairs, Matrix(chunk.inputs), keys_t, {chunk.stacked, kChunk, K});
  for (Index i = 0; i < chunk.stacked; ++i) {
    for (int c = 0; c < kChunk; c += kLanes) {
      const Vec pair = load(chunk.pairs[i] + c) * load(chunk.decays[i] + c);
      store(chunk.pairs[i] + c, pair);
      store(chunk.scores[i] + c, pair * load(chunk.beta + c));
    }
    scale(chunk.reads[i], chunk.read_factors[i], chunk.inputs[i], K);
  }
  for (int j = 0; j < kChunk; ++j) {
    scale(chunk.writes[j], chunk.to_end[j] * chunk.beta[j], chunk.keys()[j], K);
  }
}

void differentiate_head_decay(const Chunk& chunk, ChunkGradients& d) {
  const Index K = chunk.K;
  float along_reads[2 * kChunk], along_keys[kChunk], write_factors[kChunk];
  row_dots(along_reads, d.reads, chunk.reads, chunk.stacked, K);
  row_dots(along_keys, d.writes, chunk.keys(), kChunk, K);

  // The gradient of g_m sums the terms whose decay includes token m: the carried state, reads at
  // i >= m, scores with j < m <= i, and writes at j < m. No term is added and later subtracted.
  float* dg = d.g[0];
  float reads = dot(d.carry[0], chunk.carry[0], K);
  Vec columns[kChunk / kLanes] = {};  // Σ_{i>=m} d scores ⊙ pairs
  for (int m = kChunk - 1; m >= 0; --m) {
    for (Index row = m; row < chunk.stacked; row += kChunk) reads += along_reads[row];
    Vec across{};
    for (int c = 0; c < kChunk; c += kLanes) {
      const Vec beta = load(chunk.beta + c);
      Vec& column = columns[c / kLanes];
      for (Index row = m; row < chunk.stacked; row += kChunk) {
        const Vec d_score = load(d.scores[row] + c);
        column += d_score * load(chunk.pairs[row] + c);
        store(d.scores[row] + c, d_score * beta * load(chunk.decays[row] + c));
      }
      across += lanes_from(c) < m ? column * beta : Vec{};
    }
    dg[m] = reads + sum(across);
  }
  float writes = 0;
  for (int j = 0; j < kChunk; ++j) {
    dg[j] += writes;
    write_factors[j] = chunk.to_end[j] * chunk.beta[j];
    writes += write_factors[j] * along_keys[j];
    d.beta[j] = columns[j / kLanes][j % kLanes] + chunk.to_end[j] * along_keys[j];
  }

  // d.scores now holds the gradient of the plain dot products.
  const Matrix dq = d.reads, dk = dq.from_row(kChunk), q_dots = d.scores;
  product(dq, Lower{q_dots}, chunk.keys(), {kChunk, K, kChunk},
          PlusScaledRows{dq, chunk.read_factors});
  product(chunk.delta ? d.writes : dk, LowerTransposed{q_dots}, chunk.queries(),
          {kChunk, K, kChunk}, PlusScaledRows{d.writes, write_factors});
  if (!chunk.delta) return;

  // A key stands on both sides of k·k. The upper triangle is still zero, so it takes the mirror.
  const Matrix k_dots = d.scores.from_row(kChunk);
  for (int i = 0; i < kChunk; ++i) {
    for (int j = 0; j < i; ++j) k_dots[j][i] = k_dots[i][j];
  }
  product(dk, k_dots, chunk.keys(), {kChunk, K, kChunk},
          PlusScaledRows{dk, chunk.read_factors + kChunk});
  for (int j = 0; j < kChunk; ++j) add(dk[j], 1.f, d.writes[j], K);
}

}  // namespace lengthwise

// One chunk of GLA or the gated delta rule, as matrices that act on the state S before the chunk.
//
// With D_ij the decay after token j through token i, and γ_i the decay from the chunk's start
// through token i:
//
//   U  = V                                                   GLA
//   Uᵢ = βᵢ (vᵢ − γᵢ kᵢ S − Σ_{j<i} D_ij (kᵢ·kⱼ) Uⱼ)          the delta rule
//   Oᵢ = scale (γᵢ qᵢ S + Σ_{j<=i} D_ij (qᵢ·kⱼ) Uⱼ)
//   S' = γ_last S + Σⱼ D_last,j kⱼᵀ Uⱼ
//
// Decays are built as products, never as exp of a difference of running sums. So nothing overflows,
// and one huge decay, even -inf, leaves the small ones after it exact.
#pragma once

#include "kernels.h"

namespace lengthwise {

// "Stacked" matrices have a row per query, and for the delta rule a row per key below those.
struct Chunk {
  explicit Chunk(const Recurrence& args)
      : K(padded(args.K)),
        delta(args.beta),
        stacked(delta ? 2 * kChunk : kChunk),
        inputs(2 * kChunk, K),
        reads(stacked, K),
        writes(kChunk, K),
        scores(stacked, kChunk),
        carry(1, K),
        decays(args.per_channel ? kChunk : stacked, args.per_channel ? K : kChunk) {}

  Matrix queries() const { return inputs; }
  Matrix keys() const { return inputs.from_row(kChunk); }

  Index K;
  bool delta;
  Index stacked;
  Tokens tokens;
  Buffer inputs;  // q above k
  Buffer reads;   // stacked: scale γ q, and −γ k
  Buffer writes;  // D_last,j kⱼ
  Buffer scores;  // stacked: scale D (q·k) on and below the diagonal, and −D (k·k) below it
  Buffer carry;   // γ_last for each key channel
  float beta[kChunk];

  // Per channel, exp(g). Per head, the stacked factors that turn dot products into scores.
  Buffer decays;
  // Per head only: the factors that turn inputs into reads and writes.
  float read_factors[2 * kChunk], write_factors[kChunk];
};

// The gradients of a chunk's matrices, summed over the value columns.
struct ChunkGradients {
  explicit ChunkGradients(const Chunk& chunk)
      : reads_t(chunk.K, chunk.stacked),
        writes_t(chunk.K, kChunk),
        scores(chunk.stacked, kChunk),
        carry(1, chunk.K),
        beta(1, kChunk) {}

  void clear() {
    for (Buffer* buffer : {&reads_t, &writes_t, &scores, &carry, &beta}) buffer->clear();
  }

  Buffer reads_t, writes_t;  // transposed
  Buffer scores, carry, beta;
};

// Per head: `keys_t` is working memory of K × kChunk.
void prepare_head_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t);
void prepare_channel_decay(Chunk& chunk, const Recurrence& args, Index head);

// On entry d_inputs holds the gradient of the reads, and on return that of q above that of k.
// dg is one row of kChunk per head, and kChunk rows of K per channel.
void differentiate_head_decay(const Chunk& chunk, ChunkGradients& d, Matrix d_writes,
                              Matrix d_inputs, float* dg);
void differentiate_channel_decay(const Chunk& chunk, const ChunkGradients& d, float scale,
                                 Matrix d_writes, Matrix d_inputs, Matrix dg);

inline void prepare(Chunk& chunk, const Recurrence& args, const Tokens& tokens, Index head,
                    Matrix keys_t) {
  chunk.tokens = tokens;
  tokens.read(chunk.queries(), args.q, args.key_head(head), args.K);
  tokens.read(chunk.keys(), args.k, args.key_head(head), args.K);
  if (chunk.delta) tokens.read_scalars(chunk.beta, args.beta, head);
  if (args.per_channel) {
    prepare_channel_decay(chunk, args, head);
  } else {
    prepare_head_decay(chunk, args, head, keys_t);
  }
}

inline void prefetch_inputs(const Recurrence& args, const Tokens& tokens, Index head) {
  tokens.prefetch(args.q, args.key_head(head), args.K);
  tokens.prefetch(args.k, args.key_head(head), args.K);
  tokens.prefetch(args.g, head, args.per_channel ? args.K : 1);
  if (args.beta) tokens.prefetch(args.beta, head, 1);
}

// The delta rule's U, by forward substitution. `values` holds V on entry and U / β on return.
inline void solve(const Chunk& chunk, Matrix state, Matrix values, Matrix u, Index width) {
  product(values, chunk.reads.from_row(kChunk), state, {kChunk, width, chunk.K}, Plus{values});
  for (int i = 0; i < kChunk; ++i) {
    add_row_product(values.from_row(i), chunk.scores.from_row(kChunk + i), u, width, i);
    scale(u[i], chunk.beta[i], values[i], width);
  }
}

// after = S'. It may be the same matrix as `before`.
inline void advance(const Chunk& chunk, Matrix before, Matrix u, Matrix after, Index width) {
  product(after, Transposed{chunk.writes}, u, {chunk.K, width, kChunk},
          PlusScaledRows{before, chunk.carry[0]});
}

}  // namespace lengthwise

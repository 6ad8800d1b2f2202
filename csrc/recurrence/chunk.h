// One chunk of GLA or the gated delta rule, as matrices that act on the state S before the chunk.
//
// With D_ij the decay after token j through token i, γ_i the decay from the chunk's start through
// token i, and β = 1 for GLA:
//
//   E  = V                                                 GLA
//   Eᵢ = vᵢ − γᵢ kᵢ S − Σ_{j<i} D_ij (kᵢ·kⱼ) βⱼ Eⱼ          the delta rule's errors
//   Oᵢ = scale (γᵢ qᵢ S + Σ_{j<=i} D_ij (qᵢ·kⱼ) βⱼ Eⱼ)
//   S' = γ_last S + Σⱼ D_last,j βⱼ kⱼᵀ Eⱼ
//
// Decays are built as products, never as exp of a difference of running sums. So nothing overflows,
// and one huge decay, even -inf, leaves the small ones after it exact.
#pragma once

#include "core/kernels.h"
#include "core/product.h"

namespace lengthwise {

// "Stacked" matrices have a row per query, and for the delta rule a row per key below those.
struct Chunk {
  explicit Chunk(const Recurrence& args)
      : K(padded(args.K)),
        delta(args.beta),
        stacked(delta ? 2 * kChunk : kChunk),
        decays(args.per_channel ? kChunk : stacked, args.per_channel ? K : kChunk) {}

  Matrix queries() const { return inputs; }
  Matrix keys() const { return inputs.from_row(kChunk); }

  Index K;
  bool delta;
  Index stacked;
  Tokens tokens;
  Buffer inputs{2 * kChunk, K};    // q above k
  Buffer reads{stacked, K};        // stacked: scale γ q, and −γ k
  Buffer writes{kChunk, K};        // D_last,j βⱼ kⱼ
  Buffer scores{stacked, kChunk};  // stacked: scale D (q·k) β, and −D (k·k) β below the diagonal
  Buffer solver{kChunk, kChunk};   // (I − the keys' scores)⁻¹, which turns v − γ k S into E
  Buffer carry{1, K};              // γ_last for each key channel
  Buffer decays;                   // per channel, exp(g); per head, stacked: scale D, and −D
  float beta[kChunk];

  // Per head only.
  Buffer pairs{stacked, kChunk};  // the scores without β
  float to_end[kChunk], read_factors[2 * kChunk];
};

// The gradients of a chunk's matrices, summed over the value columns.
struct ChunkGradients {
  explicit ChunkGradients(Index K)
      : reads(2 * kChunk, K),
        writes(kChunk, K),
        scores(2 * kChunk, kChunk),
        carry(1, K),
        g(kChunk, K) {}

  Buffer reads, writes, scores, carry;
  Buffer g;  // per head, one row of kChunk; per channel, kChunk rows of K
  float beta[kChunk];
};

// `keys_t` is working memory of K × kChunk.
void prepare_head_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t);
void prepare_channel_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t);

// These fill in d.g and d.beta, and leave the gradient of q above that of k in d.reads.
void differentiate_head_decay(const Chunk& chunk, ChunkGradients& d);
void differentiate_channel_decay(const Chunk& chunk, ChunkGradients& d, float scale);

inline void read_inputs(Chunk& chunk, const Recurrence& args, const Tokens& tokens, Index head) {
  chunk.tokens = tokens;
  tokens.read(chunk.queries(), args.q, args.key_head(head), args.K);
  tokens.read(chunk.keys(), args.k, args.key_head(head), args.K);
}

inline void prefetch_inputs(const Recurrence& args, const Tokens& tokens, Index head) {
  tokens.prefetch(args.q, args.key_head(head), args.K);
  tokens.prefetch(args.k, args.key_head(head), args.K);
  tokens.prefetch(args.g, head, args.per_channel ? args.K : 1);
  tokens.prefetch(args.beta, head, 1);
}

// solver = (I − a)⁻¹ for a strictly lower triangle, by forward substitution in registers.
inline void invert(Matrix solver, Matrix a) {
#pragma GCC unroll 4
  for (int c = 0; c < kChunk; c += kLanes) {
    Vec rows[kChunk];
#pragma GCC unroll 16
    for (int i = c; i < kChunk; ++i) {
      rows[i] = lanes_from(c) == i ? splat(1.f) : Vec{};
#pragma GCC unroll 16
      for (int j = c; j < i; ++j) rows[i] += a[i][j] * rows[j];
      store(solver[i] + c, rows[i]);
    }
  }
}

// Builds the matrices of a chunk whose inputs have been read.
inline void prepare(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t) {
  if (chunk.delta) {
    chunk.tokens.read_scalars(chunk.beta, args.beta, head);
  } else {
    std::fill_n(chunk.beta, kChunk, 1.f);
  }
  (args.per_channel ? prepare_channel_decay : prepare_head_decay)(chunk, args, head, keys_t);
  if (chunk.delta) invert(chunk.solver, chunk.scores.from_row(kChunk));
}

}  // namespace lengthwise

// A chunk's matrices when each key channel has its own decay. D_ij then sits inside the dot product
// qᵢ·kⱼ, so the keys are decayed one token at a time and scored on the way.
#include "recurrence/chunk.h"

namespace lengthwise {
namespace {

// Each lane is a key, so no score needs a sum across lanes. `keys_t` is used up.
template <bool Delta>
void score(Chunk& chunk, float scale, Matrix keys_t) {
  constexpr int kRows = 4;
  const Matrix q = chunk.queries(), k = chunk.keys(), decays = chunk.decays, scores = chunk.scores;
  for (int first = 0; first < kChunk; first += kLanes) {
    const IntVec j = lanes_from(first);
    const Vec beta = load(chunk.beta + first);
    for (int top = first; top < kChunk; top += kRows) {
      Vec by_query[kRows] = {}, by_key[kRows] = {};
      for (Index c = 0; c < chunk.K; ++c) {
        Vec keys = load(keys_t[c] + first);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const int i = top + r;
          keys = j < i ? keys * decays[i][c] : keys;
          by_query[r] += keys * q[i][c];
          if (Delta) by_key[r] += keys * k[i][c];
        }
        store(keys_t[c] + first, keys);
      }
      for (int r = 0; r < kRows; ++r) {
        const int i = top + r;
        store(scores[i] + first, j <= i ? scale * beta * by_query[r] : Vec{});
        if (Delta) store(scores[kChunk + i] + first, j < i ? -beta * by_key[r] : Vec{});
      }
    }
  }
}

// One vector of channels, for every token of a chunk.
using Strip = Vec[kChunk];

// Differentiates Σ_{j<i} d_scores[i][j] readers[i] D_ij written[j]. Horner's rule applies each D_ij
// as the product of its factors. `d_readers` comes with the gradient of γ readers.
[[gnu::always_inline]] inline void differentiate_pairs(Matrix d_scores, const Strip& decay,
                                                       const Strip& readers, const Strip& written,
                                                       Strip& d_readers, Strip& d_written) {
  Strip total;
#pragma GCC unroll 16
  for (int i = 0; i < kChunk; ++i) total[i] = d_readers[i] * decay[0];
#pragma GCC unroll 16
  for (int j = 0; j + 1 < kChunk; ++j) {
#pragma GCC unroll 16
    for (int i = j + 1; i < kChunk; ++i) {
      total[i] = (total[i] + d_scores[i][j] * written[j]) * decay[j + 1];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kChunk; ++i) d_readers[i] = std::exchange(total[i], Vec{});
#pragma GCC unroll 16
  for (int i = kChunk - 1; i > 0; --i) {
#pragma GCC unroll 16
    for (int j = 0; j < i; ++j) total[j] = (total[j] + d_scores[i][j] * readers[i]) * decay[i];
  }
#pragma GCC unroll 16
  for (int j = 0; j < kChunk; ++j) d_written[j] += total[j];
}

}  // namespace

void prepare_channel_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix keys_t) {
  const Index K = chunk.K;
  const Matrix q = chunk.queries(), k = chunk.keys(), decays = chunk.decays;
  chunk.tokens.read(decays, args.g, head, args.K);

  for (Index c = 0; c < K; c += kLanes) {
    Vec log_total{}, gamma = splat(1.f), to_end = splat(1.f);
    for (int i = 0; i < kChunk; ++i) {
      const Vec g = load(decays[i] + c), decay = exp(g);
      log_total += g;
      gamma *= decay;
      store(decays[i] + c, decay);
      store(chunk.reads[i] + c, args.scale * gamma * load(q[i] + c));
      if (chunk.delta) store(chunk.reads[kChunk + i] + c, -gamma * load(k[i] + c));
    }
    store(chunk.carry[0] + c, exp(log_total));
    for (int j = kChunk - 1; j >= 0; --j) {
      store(chunk.writes[j] + c, chunk.beta[j] * to_end * load(k[j] + c));
      to_end *= load(decays[j] + c);
    }
  }

  transpose(keys_t, k, kChunk, K);
  (chunk.delta ? score<true> : score<false>)(chunk, args.scale, keys_t);
}

// The memory is written with β k. It is read with scale q, and by the delta rule with −k as well.
void differentiate_channel_decay(const Chunk& chunk, ChunkGradients& d, float scale) {
  const Matrix d_scores = d.scores, d_inputs = d.reads, d_writes = d.writes, dg = d.g;
  Strip d_beta = {};
  for (Index c = 0; c < chunk.K; c += kLanes) {
    // These gradients leave out the undecayed terms i = j, which would only cancel in dg.
    Strip q, k, written, decay, dq, d_written = {}, erasing, d_erasing = {};
    for (int i = 0; i < kChunk; ++i) {
      q[i] = scale * load(chunk.queries()[i] + c);
      k[i] = load(chunk.keys()[i] + c);
      written[i] = chunk.beta[i] * k[i];
      erasing[i] = -k[i];
      decay[i] = load(chunk.decays[i] + c);
      dq[i] = load(d_inputs[i] + c);
      if (chunk.delta) d_erasing[i] = load(d_inputs[kChunk + i] + c);
    }
    differentiate_pairs(d_scores, decay, q, written, dq, d_written);
    if (chunk.delta) {
      differentiate_pairs(d_scores.from_row(kChunk), decay, erasing, written, d_erasing, d_written);
    }

    Vec later = load(d.carry[0] + c) * load(chunk.carry[0] + c), to_end = splat(1.f);
    for (int m = kChunk - 1; m >= 0; --m) {
      later += q[m] * dq[m] + erasing[m] * d_erasing[m] - written[m] * d_written[m];
      store(dg[m] + c, later);
      store(d_inputs[m] + c, scale * (dq[m] + d_scores[m][m] * written[m]));
      const Vec whole = d_written[m] + d_scores[m][m] * q[m] + to_end * load(d_writes[m] + c);
      store(d_inputs[kChunk + m] + c, chunk.beta[m] * whole - d_erasing[m]);
      d_beta[m] += k[m] * whole;
      to_end *= decay[m];
    }
    Vec earlier{};
    for (int m = 1; m < kChunk; ++m) {
      earlier += load(d_writes[m - 1] + c) * load(chunk.writes[m - 1] + c);
      store(dg[m] + c, load(dg[m] + c) + earlier);
    }
  }
  for (int m = 0; chunk.delta && m < kChunk; ++m) d.beta[m] = sum(d_beta[m]);
}

}  // namespace lengthwise

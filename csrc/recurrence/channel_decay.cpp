// A chunk's matrices when each key channel has its own decay. D_ij then sits inside the dot product
// qᵢ·kⱼ, so the keys are decayed one token at a time and scored on the way.
#include "recurrence/chunk.h"

namespace lengthwise {

void prepare_channel_decay(Chunk& chunk, const Recurrence& args, Index head, Matrix) {
  const Index K = chunk.K;
  const Matrix q = chunk.queries(), k = chunk.keys(), decays = chunk.decays, writes = chunk.writes;
  chunk.tokens.read(decays, args.g, head, args.K);

  for (Index c = 0; c < K; c += kLanes) {
    Vec log_total{}, gamma = splat(args.scale);
    for (int i = 0; i < kChunk; ++i) {
      const Vec g = load(decays[i] + c), decay = exp(g);
      log_total += g;
      gamma *= decay;
      store(decays[i] + c, decay);
      store(chunk.reads[i] + c, gamma * load(q[i] + c));
      store(writes[i] + c, load(k[i] + c));
    }
    store(chunk.carry[0] + c, exp(log_total));
  }

  for (int i = 0; i < kChunk; ++i) {
    for (int j = 0; j < i; ++j) {
      Vec score{};
      for (Index c = 0; c < K; c += kLanes) {
        const Vec key = load(writes[j] + c) * load(decays[i] + c);
        store(writes[j] + c, key);
        score += key * load(q[i] + c);
      }
      chunk.scores[i][j] = args.scale * sum(score);
    }
    chunk.scores[i][i] = args.scale * dot(q[i], k[i], K);
  }
}

void differentiate_channel_decay(const Chunk& chunk, ChunkGradients& d, float scale) {
  const Matrix d_scores = d.scores, d_inputs = d.reads, d_writes = d.writes, dg = d.g;
  for (Index c = 0; c < chunk.K; c += kLanes) {
    // dq and dk leave out the undecayed terms i = j, which would only cancel in dg.
    Vec q[kChunk], k[kChunk], decay[kChunk], dq[kChunk], dk[kChunk] = {};
    for (int i = 0; i < kChunk; ++i) {
      q[i] = scale * load(chunk.queries()[i] + c);
      k[i] = load(chunk.keys()[i] + c);
      decay[i] = load(chunk.decays[i] + c);
      dq[i] = load(d_inputs[i] + c) * decay[0];
    }
    // Horner's rule applies each D_ij as the product of its factors.
    for (int j = 0; j + 1 < kChunk; ++j) {
      for (int i = j + 1; i < kChunk; ++i) dq[i] = (dq[i] + d_scores[i][j] * k[j]) * decay[j + 1];
    }
    for (int i = kChunk - 1; i > 0; --i) {
      for (int j = 0; j < i; ++j) dk[j] = (dk[j] + d_scores[i][j] * q[i]) * decay[i];
    }

    Vec later = load(d.carry[0] + c) * load(chunk.carry[0] + c), to_end = splat(1.f);
    for (int m = kChunk - 1; m >= 0; --m) {
      later += q[m] * dq[m] - k[m] * dk[m];
      store(dg[m] + c, later);
      store(d_inputs[m] + c, scale * (dq[m] + d_scores[m][m] * k[m]));
      store(d_inputs[kChunk + m] + c,
            dk[m] + d_scores[m][m] * q[m] + to_end * load(d_writes[m] + c));
      to_end *= decay[m];
    }
    Vec earlier{};
    for (int m = 1; m < kChunk; ++m) {
      earlier += load(d_writes[m - 1] + c) * load(chunk.writes[m - 1] + c);
      store(dg[m] + c, load(dg[m] + c) + earlier);
    }
  }
}

}  // namespace lengthwise

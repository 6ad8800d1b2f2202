// What the kernels take. Shapes use B (batch), T (tokens), N (sequences), H (key heads),
// HV (value heads), K and V (head sizes). The bindings have checked every one of them.
#pragma once

#include "core/sequence.h"

namespace lengthwise {

// GLA, or the gated delta rule when beta is present.
struct Recurrence {
  Index T, H, HV, K, V;
  std::vector<Sequence> sequences;
  Tensor q, k;  // [B, T, H, K]
  Tensor v;     // [B, T, HV, V]
  Tensor g;     // [B, T, HV, K] if per_channel, else [B, T, HV, 1]
  Tensor beta;  // [B, T, HV]
  bool per_channel;
  float scale;
  Index slabs = 1;  // value columns are independent, so a head can be split among this many tasks
  Tensor initial;   // [N, HV, K, V]; zeros if absent
  // The forward pass saves one state per segment, and the backward pass recomputes those between.
  Index segment = kChunk;  // in tokens, a multiple of kChunk
  Tensor saved;            // [B T / segment, HV, K, V]

  Index key_head(Index value_head) const { return value_head / (HV / H); }
  Index tasks() const { return Index(sequences.size()) * HV * slabs; }
};

struct RecurrenceForward : Recurrence {
  Tensor o, final;
  Tensor errors;  // [B, T, HV, V]: the delta rule's E (see recurrence/chunk.h), if wanted
};

// For the delta rule, v holds the forward pass's errors.
// The gradients of q, k, g and beta have HV · slabs heads, one per task; the caller sums them.
struct RecurrenceBackward : Recurrence {
  Tensor d_o, d_final;
  Tensor dq, dk, dv, dg, dbeta, d_initial;
};

// T is 1. The state is fp32 with contiguous rows.
struct RecurrenceStep : Recurrence {
  Tensor o, state;
};

// A unit vector is x (Σ x² + kUnitEps)^−½.
constexpr float kUnitEps = 1e-6f;

// Sums over the unit keys so far, in fp32 with contiguous rows.
struct Moments {
  Tensor second;  // [N, H, K (K + 1) / 2]: the lower triangle of Σ k kᵀ, row after row
  Tensor first;   // [N, H, K]: Σ k
};

struct Ccq {
  Index H, K;
  std::vector<Sequence> sequences;
  Tensor q, k;      // [B, T, H, K]
  Tensor strength;  // [B, T, H]
  bool centered;
  Index steps = 1;
  Moments moments;
  std::vector<Index> counts;  // [N]: the real tokens before this call

  Index tasks() const { return Index(sequences.size()) * H; }
};

struct CcqForward : Ccq {
  Tensor out;
  Moments final;
};

struct CcqBackward : Ccq {
  Tensor d_out, dq, dk, d_strength;
  Moments d_final, d_initial;
};

// T is 1. The moments and `pending`, [N, H, slots, K], are updated in place.
struct CcqStep : Ccq {
  Tensor out, pending;
  Index slots;
};

struct FmaLimit {
  Index flops;
};

void run(const FmaLimit& args, int threads);
void run(const RecurrenceForward& args, int threads);
void run(const RecurrenceBackward& args, int threads);
void run(const RecurrenceStep& args, int threads);
void run(const CcqForward& args, int threads);
void run(const CcqBackward& args, int threads);
void run(const CcqStep& args, int threads);

}  // namespace lengthwise

// Python entry points of GLA and the gated delta rule. Callers allocate every result.
#include <nanobind/stl/tuple.h>

#include "bindings/arrays.h"

namespace lengthwise {
namespace {

// q, k, v, g, beta, initial state, mask, cu_seqlens, scale
using Inputs = std::tuple<Array, Array, Array, Array, Optional, Optional, std::optional<Mask>,
                          std::optional<Integers>, float>;

// Fills in what every direction shares, and returns B and N.
std::pair<Index, Index> read(Recurrence& a, const Inputs& inputs, Index slabs) {
  const auto& [q, k, v, g, beta, initial, mask, offsets, scale] = inputs;
  const Index B = extent(q, "q", 0);
  a.T = extent(q, "q", 1), a.H = extent(q, "q", 2), a.K = extent(q, "q", 3);
  a.HV = extent(v, "v", 2), a.V = extent(v, "v", 3);
  require(a.H > 0 && a.K > 0, "q", "needs at least one head and one channel");
  require(a.HV > 0 && a.V > 0 && a.HV % a.H == 0, "v", "needs a multiple of the key heads");
  require(slabs >= 1 && slabs <= ceil_div(a.V, kLine), "slabs", "is out of range");
  a.sequences = sequences(B, a.T, mask, offsets);
  const Index N = a.sequences.size();
  a.per_channel = extent(g, "g", 3) != 1;
  a.q = view(q, "q", {B, a.T, a.H, a.K});
  a.k = view(k, "k", {B, a.T, a.H, a.K});
  a.v = view(v, "v", {B, a.T, a.HV, a.V});
  a.g = view(g, "g", {B, a.T, a.HV, a.per_channel ? a.K : 1});
  a.beta = view(beta, "beta", {B, a.T, a.HV});
  a.initial = view(initial, "initial_state", {N, a.HV, a.K, a.V});
  a.scale = scale;
  a.slabs = slabs;
  return {B, N};
}

Index count_saved(Recurrence& a, Index B, Index segment) {
  require(segment > 0 && segment % kChunk == 0, "segment", "must be whole chunks");
  a.segment = segment;
  return B * a.T / segment;
}

void forward(const Inputs& inputs, const std::tuple<Array, Optional, Optional, Optional>& results,
             Index segment, Index slabs, int threads) {
  RecurrenceForward a;
  const auto [B, N] = read(a, inputs, slabs);
  const auto& [o, final, saved, errors] = results;
  a.o = output(o, "o", {B, a.T, a.HV, a.V});
  a.errors = output(errors, "errors", {B, a.T, a.HV, a.V});
  a.final = output(final, "final state", {N, a.HV, a.K, a.V});
  a.saved = output(saved, "saved states", {count_saved(a, B, segment), a.HV, a.K, a.V});
  launch(a, threads);
}

void backward(const Inputs& inputs, const std::tuple<Array, Array, Optional>& given,
              const std::tuple<Array, Array, Array, Array, Optional, Optional>& results,
              Index segment, Index slabs, int threads) {
  RecurrenceBackward a;
  const auto [B, N] = read(a, inputs, slabs);
  const auto& [saved, d_o, d_final] = given;
  const auto& [dq, dk, dv, dg, dbeta, d_initial] = results;
  const Index parts = a.HV * slabs;
  require(dbeta || !a.beta, "dbeta", "is missing");
  a.saved = view(saved, "saved states", {count_saved(a, B, segment), a.HV, a.K, a.V});
  a.d_o = view(d_o, "the gradient of o", {B, a.T, a.HV, a.V});
  a.d_final = view(d_final, "the gradient of the final state", {N, a.HV, a.K, a.V});
  a.dq = output(dq, "dq", {B, a.T, parts, a.K});
  a.dk = output(dk, "dk", {B, a.T, parts, a.K});
  a.dv = output(dv, "dv", {B, a.T, a.HV, a.V});
  a.dg = output(dg, "dg", {B, a.T, parts, a.per_channel ? a.K : 1});
  a.dbeta = output(dbeta, "dbeta", {B, a.T, parts});
  a.d_initial = output(d_initial, "the gradient of the initial state", {N, a.HV, a.K, a.V});
  launch(a, threads);
}

void step(const Inputs& inputs, const Array& o, const Array& state, int threads) {
  RecurrenceStep a;
  const auto [B, N] = read(a, inputs, 1);
  require(a.T == 1 && N == B, "q", "must hold one token per row");
  a.o = view(o, "o", {B, 1, a.HV, a.V});
  a.state = float_rows(state, "state", {B, a.HV, a.K, a.V});
  launch(a, threads);
}

}  // namespace

void bind_recurrence(nb::module_& module) {
  module.def("recurrence_forward", forward);
  module.def("recurrence_backward", backward);
  module.def("recurrence_step", step);
}

}  // namespace lengthwise

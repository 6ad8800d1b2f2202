// Python entry points of the curvature-conditioned query. Callers allocate every result.
#include <nanobind/stl/tuple.h>

#include "bindings/ccq_arrays.h"

namespace lengthwise {
namespace {

// q, k, strength, second moments, first moments, counts, mask, cu_seqlens, centered, steps
using Inputs = std::tuple<Array, Array, Array, Array, Array, Integers, std::optional<Mask>,
                          std::optional<Integers>, bool, Index>;

// Fills in what every direction shares, and returns B and T.
std::pair<Index, Index> read(Ccq& a, const Inputs& inputs) {
  const auto& [q, k, strength, second, first, counts, mask, offsets, centered, steps] = inputs;
  const Index B = extent(q, "q", 0), T = extent(q, "q", 1);
  a.H = extent(q, "q", 2), a.K = extent(q, "q", 3);
  require(a.H > 0 && a.K > 0, "q", "needs at least one head and one channel");
  a.sequences = sequences(B, T, mask, offsets);
  a.q = view(q, "q", {B, T, a.H, a.K});
  a.k = view(k, "k", {B, T, a.H, a.K});
  a.strength = view(strength, "strength", {B, T, a.H});
  require(steps > 0, "steps", "must be at least 1");
  a.centered = centered, a.steps = steps;
  read_moments(a, second, first, counts);
  return {B, T};
}

void forward(const Inputs& inputs, const std::tuple<Array, Array, Array>& results, int threads) {
  CcqForward a;
  const auto [B, T] = read(a, inputs);
  const auto& [out, second, first] = results;
  a.out = output(out, "q_clean", {B, T, a.H, a.K});
  a.final = moments(a, second, first);
  launch(a, threads);
}

void backward(const Inputs& inputs, const std::tuple<Array, Array, Array>& given,
              const std::tuple<Array, Array, Array, Array, Array>& results, int threads) {
  CcqBackward a;
  const auto [B, T] = read(a, inputs);
  const auto& [d_out, d_final_second, d_final_first] = given;
  const auto& [dq, dk, d_strength, d_second, d_first] = results;
  a.d_out = view(d_out, "the gradient of q_clean", {B, T, a.H, a.K});
  a.d_final = moments(a, d_final_second, d_final_first);
  a.dq = output(dq, "dq", {B, T, a.H, a.K});
  a.dk = output(dk, "dk", {B, T, a.H, a.K});
  a.d_strength = view(d_strength, "the gradient of strength", {B, T, a.H});
  a.d_initial = moments(a, d_second, d_first);
  launch(a, threads);
}

void step(const Inputs& inputs, const Array& out, const Array& pending, int threads) {
  CcqStep a;
  const auto [B, T] = read(a, inputs);
  require(T == 1 && Index(a.sequences.size()) == B, "q", "must hold one token per row");
  a.out = view(out, "q_clean", {B, 1, a.H, a.K});
  read_pending(a, pending);
  launch(a, threads);
}

}  // namespace

void bind_ccq(nb::module_& module) {
  module.def("ccq_forward", forward);
  module.def("ccq_backward", backward);
  module.def("ccq_step", step);
}

}  // namespace lengthwise

// Python entry points of the suffix match and the copy head. Callers allocate every result.
#include "attention/copying.h"

#include <nanobind/stl/tuple.h>

#include "attention/suffix.h"
#include "bindings/arrays.h"

namespace lengthwise {
namespace {

SuffixMatch read(const Array& x, const Array& gain) {
  const Index B = extent(x, "x", 0), N = extent(x, "x", 1), H = extent(x, "x", 2);
  const Index K = extent(x, "x", 3), taps = extent(gain, "gain", 0);
  require(0 < taps && taps <= K && taps <= N, "gain", "needs a channel and a token for each tap");
  return {B,
          N - taps + 1,
          H,
          K,
          taps,
          view(x, "x", {B, N, H, K}),
          rows(view(gain, "gain", {taps, H, K}), 3)};
}

void suffix_forward(const Array& x, const Array& gain, const Array& u, int threads) {
  const SuffixMatch a = read(x, gain);
  launch(SuffixMatchForward{a, output(u, "u", {a.B, a.T, a.H, a.K})}, threads);
}

void suffix_backward(const Array& x, const Array& gain, const Array& du, const Array& dx,
                     const Array& d_gain, int threads) {
  const SuffixMatch a = read(x, gain);
  launch(SuffixMatchBackward{a, view(du, "du", {a.B, a.T, a.H, a.K}),
                             output(dx, "dx", {a.B, a.taps - 1 + a.T, a.H, a.K}),
                             view(d_gain, "d_gain", {a.B, a.taps, a.H, a.K})},
         threads);
}

using Ids = nb::ndarray<nb::device::cpu, Index, nb::ndim<2>>;
// q, k, ids, targets, window, log_sum, share
using CopyingArrays = std::tuple<Array, Array, Ids, Ids, Index, Array, Array>;

std::vector<std::int32_t> narrowed(const Ids& ids, const char* name, Index B, Index T) {
  require(Index(ids.shape(0)) == B && Index(ids.shape(1)) == T, name, "has the wrong shape");
  std::vector<std::int32_t> all(B * T);
  for (Index i = 0; i < B * T; ++i) all[i] = std::int32_t(ids(i / T, i % T));
  return all;
}

Copying read(const CopyingArrays& arrays) {
  const auto& [q, k, ids, targets, window, log_sum, share] = arrays;
  Copying a;
  a.B = extent(q, "q", 0), a.T = extent(q, "q", 1), a.S = extent(k, "k", 1);
  a.H = extent(q, "q", 2), a.K = extent(q, "q", 3), a.window = std::min(window, a.S + 1);
  require(a.K > 0 && a.S >= a.T && window > 0, "k", "must be as long as q, with a window above 0");
  a.q = view(q, "q", {a.B, a.T, a.H, a.K});
  a.k = view(k, "k", {a.B, a.S, a.H, a.K});
  a.ids = narrowed(ids, "ids", a.B, a.S);
  a.targets = narrowed(targets, "targets", a.B, a.T);
  a.log_sum = view(log_sum, "log_sum", {a.B, a.T, a.H});
  a.share = view(share, "share", {a.B, a.T, a.H});
  return a;
}

void copying_forward(const CopyingArrays& arrays, int threads) {
  launch(CopyingForward{read(arrays)}, threads);
}

void copying_backward(const CopyingArrays& arrays, const Array& d_log_sum, const Array& d_share,
                      const Array& dq, const Array& dk, int threads) {
  const Copying a = read(arrays);
  launch(
      CopyingBackward{a, view(d_log_sum, "d_log_sum", {a.B, a.T, a.H}),
                      view(d_share, "d_share", {a.B, a.T, a.H}),
                      view(dq, "dq", {a.B, a.T, a.H, a.K}), view(dk, "dk", {a.B, a.S, a.H, a.K})},
      threads);
}

}  // namespace

void bind_copying(nb::module_& module) {
  module.def("suffix_forward", suffix_forward);
  module.def("suffix_backward", suffix_backward);
  module.def("copying_forward", copying_forward);
  module.def("copying_backward", copying_backward);
}

}  // namespace lengthwise

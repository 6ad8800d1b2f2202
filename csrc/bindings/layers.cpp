// Python entry points of the layers around the recurrence. Callers allocate every result.
#include <nanobind/stl/tuple.h>

#include "bindings/layer_arrays.h"

namespace lengthwise {
namespace {

Rows count_rows(const Array& x, const char* name) {
  const Rows size{extent(x, name, 0), extent(x, name, 1)};
  require(size.D > 0, name, "needs at least one channel");
  return size;
}

// x, weight, gate, share, eps
using NormInputs = std::tuple<Array, Optional, Optional, float, float>;

Norm read(const NormInputs& inputs) {
  const auto& [x, weight, gate, share, eps] = inputs;
  const Rows n = count_rows(x, "x");
  return {n, matrix(x, "x", n), matrix(gate, "gate", n), vector(weight, "weight", n.D), share, eps};
}

void norm_forward(const NormInputs& inputs, const Array& y, int threads) {
  const Norm a = read(inputs);
  launch(NormForward{a, fresh_matrix(y, "y", a)}, threads);
}

void norm_backward(const NormInputs& inputs, const Array& dy,
                   const std::tuple<Array, Optional, Optional>& results, int threads) {
  const Norm a = read(inputs);
  const auto& [dx, d_weight, d_gate] = results;
  require(d_gate || !a.gate, "d_gate", "is missing");
  launch(NormBackward{a, matrix(dy, "dy", a), fresh_matrix(dx, "dx", a),
                      fresh_matrix(d_gate, "d_gate", a),
                      matrix(d_weight, "d_weight", {a.tasks(), a.D})},
         threads);
}

Index count_row_tasks(Index R, Index D) { return Rows{R, std::max<Index>(D, 1)}.tasks(); }

void swiglu_forward(const Array& gate, const Array& up, const Array& y, int threads) {
  const Rows n = count_rows(gate, "gate");
  launch(SwigluForward{n, matrix(gate, "gate", n), matrix(up, "up", n), fresh_matrix(y, "y", n)},
         threads);
}

void swiglu_backward(const Array& gate, const Array& up, const Array& dy, const Array& d_gate,
                     const Array& d_up, int threads) {
  const Rows n = count_rows(gate, "gate");
  launch(SwigluBackward{n, matrix(gate, "gate", n), matrix(up, "up", n), matrix(dy, "dy", n),
                        fresh_matrix(d_gate, "d_gate", n), fresh_matrix(d_up, "d_up", n)},
         threads);
}

void rotate(const Array& x, const Array& cos, const Array& sin, const Array& y, int threads) {
  const Index B = extent(x, "x", 0), T = extent(x, "x", 1), H = extent(x, "x", 2);
  const Index K = extent(x, "x", 3), half = extent(cos, "cos", 2);
  require(H > 0 && half > 0 && 2 * half <= K, "x", "needs two channels for each angle");
  launch(Rotation{{B * T, H * K},
                  T,
                  H,
                  K,
                  half,
                  view(x, "x", {B, T, H, K}),
                  output(y, "y", {B, T, H, K}),
                  float_rows(cos, "cos", {B, T, half}),
                  float_rows(sin, "sin", {B, T, half})},
         threads);
}

void cross_entropy(const Array& logits, const Integers& targets, const Array& shares,
                   const Array& nats, bool differentiate, int threads) {
  const Rows n = count_rows(logits, "logits");
  CrossEntropy a{n,
                 matrix(logits, "logits", n),
                 {},
                 vector(shares, "shares", n.R),
                 vector(nats, "nats", n.R),
                 differentiate};
  require(Index(targets.shape(0)) == n.R, "targets", "has the wrong shape");
  for (Index row = 0; row < n.R; ++row) {
    require(0 <= targets(row) && targets(row) < n.D, "A label", "is outside the vocabulary");
    a.targets.push_back(targets(row));
  }
  launch(a, threads);
}

// x, history, weight, bias, mask, cu_seqlens
using ConvolutionInputs =
    std::tuple<Array, Optional, Array, Optional, std::optional<Mask>, std::optional<Integers>>;

// Fills in what both directions share, and returns B, T and N.
std::tuple<Index, Index, Index> read(Convolution& a, const ConvolutionInputs& inputs) {
  const auto& [x, history, weight, bias, mask, offsets] = inputs;
  const Index B = extent(x, "x", 0), T = extent(x, "x", 1);
  a.sequences = sequences(B, T, mask, offsets);
  read_taps(a, extent(x, "x", 2), weight, bias, history);
  a.x = rows(view(x, "x", {B, T, a.C}), 3);
  return {B, T, a.sequences.size()};
}

void convolution_forward(const ConvolutionInputs& inputs, const Array& y, const Array& final,
                         int threads) {
  ConvolutionForward a;
  const auto [B, T, N] = read(a, inputs);
  a.y = rows(output(y, "y", {B, T, a.C}), 3);
  a.final = rows(view(final, "the new history", {N, a.W - 1, a.C}), 3);
  launch(a, threads);
}

void convolution_backward(const ConvolutionInputs& inputs, const std::tuple<Array, Optional>& given,
                          const std::tuple<Array, Optional, Array>& results, int threads) {
  ConvolutionBackward a;
  const auto [B, T, N] = read(a, inputs);
  const auto& [dy, d_final] = given;
  const auto& [dx, d_history, d_weights] = results;
  a.dy = rows(view(dy, "dy", {B, T, a.C}), 3);
  a.d_final = rows(view(d_final, "d_final", {N, a.W - 1, a.C}), 3);
  a.dx = rows(output(dx, "dx", {B, T, a.C}), 3);
  a.d_history = rows(view(d_history, "d_history", {N, a.W - 1, a.C}), 3);
  a.d_weights = rows(view(d_weights, "d_weights", {N, a.W + 1, a.C}), 3);
  launch(a, threads);
}

void project(const Array& x, const Weights& weights, const Array& y, int threads) {
  const Rows n = count_rows(x, "x");
  Projections::Layer layer = read_layer(weights, n.D);
  layer.y = matrix(y, "y", {n.R, layer.size});
  launch(Projections{n, matrix(x, "x", n), {layer}}, threads);
}

void int8_matmul(const Array& x, const Weights& weights, const Array& y, int threads) {
  const Rows n = count_rows(x, "x");
  Projections::Layer layer = read_layer(weights, n.D);
  require(bool(layer.scales), "scales", "is missing");
  layer.y = fresh_matrix(y, "y", {n.R, layer.size});
  launch(Int8Matmul{n, matrix(x, "x", n), layer}, threads);
}

Matmul::Operand operand(const Tensor& x, const char* name) {
  require(!x.bf16, name, "must be float32");
  const bool transposed = x.strides[1] != 1;
  require(!transposed || x.strides[0] == 1, name, "must have contiguous rows or columns");
  return {{x(0).floats(), x.strides[transposed]}, transposed};
}

void matmul(const Array& out, const Array& a, const Array& b, bool add, int threads) {
  const Index rows = extent(a, "a", 0), depth = extent(a, "a", 1), columns = extent(b, "b", 1);
  require(rows > 0 && depth > 0 && columns > 0, "A product", "must not be empty");
  const Matmul::Operand result = operand(output(out, "out", {rows, columns}), "out");
  require(!result.transposed, "out", "must have contiguous rows");
  launch(Matmul{rows, columns, depth, result.values, operand(view(a, "a", {rows, depth}), "a"),
                operand(view(b, "b", {depth, columns}), "b"), add},
         std::max(threads, 1));
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("norm_forward", norm_forward);
  module.def("norm_backward", norm_backward);
  module.def("count_row_tasks", count_row_tasks);
  module.def("swiglu_forward", swiglu_forward);
  module.def("swiglu_backward", swiglu_backward);
  module.def("rotate", rotate);
  module.def("cross_entropy", cross_entropy);
  module.def("convolution_forward", convolution_forward);
  module.def("convolution_backward", convolution_backward);
  module.def("matmul", matmul);
  module.def("int8_matmul", int8_matmul);
  module.def("project", project);
}

}  // namespace lengthwise

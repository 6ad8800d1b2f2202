// Python entry points of the LSTM's recurrence. Callers allocate every result.
#include "bindings/layer_arrays.h"

namespace lengthwise {
namespace {

Lstm read(const Array& gates, const Array& weight, const Array& cell) {
  const Index B = extent(gates, "gates", 0), T = extent(gates, "gates", 1);
  const Index D = extent(gates, "gates", 3);
  require(D > 0, "gates", "needs at least one channel");
  return {B,
          T,
          D,
          view(gates, "gates", {B, T, 4, D}),
          rows(view(weight, "weight", {4, D, D}), 3),
          rows(view(cell, "cell", {B, T + 1, D}), 3)};
}

void lstm_forward(const Array& gates, const Array& weight, const Array& cell, const Array& bias,
                  const Array& hidden, int threads) {
  const Lstm a = read(gates, weight, cell);
  launch(LstmForward{a, matrix(bias, "bias", {4, a.D}),
                     rows(view(hidden, "hidden", {a.B, a.T + 1, a.D}), 3)},
         threads);
}

void lstm_backward(const Array& gates, const Array& weight, const Array& cell, const Array& dy,
                   const Array& d_gates, const Array& d_hidden, const Array& d_cell, int threads) {
  const Lstm a = read(gates, weight, cell);
  launch(
      LstmBackward{a, rows(view(dy, "dy", {a.B, a.T, a.D}), 3),
                   view(d_gates, "d_gates", {a.B, a.T, 4, a.D}),
                   matrix(d_hidden, "d_hidden", {a.B, a.D}), matrix(d_cell, "d_cell", {a.B, a.D})},
      threads);
}

}  // namespace

void bind_lstm(nb::module_& module) {
  module.def("lstm_forward", lstm_forward);
  module.def("lstm_backward", lstm_backward);
}

}  // namespace lengthwise

// What the kernels of the layers around the recurrence take. R counts rows, and D their size.
#pragma once

#include "core/sequence.h"

namespace lengthwise {

// A task takes whole rows. The split ignores the threads, so sums over rows keep their order.
struct Rows {
  Index R, D;

  Index per_task() const { return std::max<Index>(8, (1 << 15) / D); }
  Index tasks() const { return ceil_div(R, per_task()); }
  Index begin(Index task) const { return task * per_task(); }
  Index end(Index task) const { return std::min(R, begin(task + 1)); }
};

struct Norm : Rows {
  Tensor x, gate;  // [R, D]; the gate may be absent
  Tensor weight;   // [D]; ones if absent
  float share;     // of each square in their sum: 1 / D for a mean
  float eps;
};

struct NormForward : Norm {
  Tensor y;
};

struct NormBackward : Norm {
  Tensor dy, dx, d_gate;
  Tensor d_weight;  // [tasks, D], for the caller to sum
};

struct SwigluForward : Rows {
  Tensor gate, up, y;
};

struct SwigluBackward : Rows {
  Tensor gate, up, dy, d_gate, d_up;
};

// A row is a token, with all of its heads.
struct Rotation : Rows {
  Index T, H, K, half;
  Tensor x, y;      // [B, T, H, K]
  Tensor cos, sin;  // [B, T, half], in fp32 with contiguous rows
};

struct CrossEntropy : Rows {
  Tensor logits;               // [R, D]; replaced by their gradient if `differentiate`
  std::vector<Index> targets;  // [R]
  Tensor shares, nats;         // [R]
  bool differentiate;
};

// C channels, and W taps of which the last weighs the current token.
struct Convolution {
  Index C, W;
  std::vector<Sequence> sequences;
  Tensor x;        // [B, T, C]
  Tensor history;  // [N, W − 1, C]; zeros if absent
  Tensor weight;   // [C, 1, W]
  Tensor bias;     // [C]; zeros if absent
};

struct ConvolutionForward : Convolution {
  Tensor y, final;  // these may be x and the history themselves
};

struct ConvolutionBackward : Convolution {
  Tensor dy, d_final, dx, d_history;
  Tensor d_weights;  // [N, W + 1, C]: the taps and then the bias, for the caller to sum
};

struct Lstm {
  Index B, T, D;
  Tensor gates;   // [B, T, 4, D]. The forward pass is given z, and leaves i, f, g and o.
  Tensor weight;  // [4, D, D]
  Tensor cell;    // [B, T + 1, D]; the first is given
};

struct LstmForward : Lstm {
  Tensor bias;    // [4, D]
  Tensor hidden;  // like the cell
};

struct LstmBackward : Lstm {
  Tensor dy, d_gates;
  Tensor d_hidden, d_cell;  // [B, D], of the first state. `d_cell` comes in as that of the last.
};

// Linear layers that read the same few rows.
struct Projections : Rows {
  struct Layer {
    Index size;
    Tensor weight;  // [size, D], with contiguous rows
    Tensor bias;    // [size]; zeros if absent
    Tensor y;       // [R, size]
    Tensor scales;  // [size]. If it is there, the weight is int8, and each row has this factor.
  };
  Tensor x;
  std::vector<Layer> layers;
};

// A layer with int8 weights, on many rows.
struct Int8Matmul : Rows {
  Tensor x;
  Projections::Layer layer;
};

struct Matmul {
  struct Operand {
    Matrix values;
    bool transposed;  // whether `values` holds its columns as rows
  };
  Index rows, columns, depth;
  Matrix out;
  Operand a, b;
  bool add;
};

void run(const Matmul& args, int threads);
void run(const Int8Matmul& args, int threads);
void run(const NormForward& args, int threads);
void run(const NormBackward& args, int threads);
void run(const SwigluForward& args, int threads);
void run(const SwigluBackward& args, int threads);
void run(const Rotation& args, int threads);
void run(const CrossEntropy& args, int threads);
void run(const ConvolutionForward& args, int threads);
void run(const ConvolutionBackward& args, int threads);
void run(const LstmForward& args, int threads);
void run(const LstmBackward& args, int threads);
void run(const Projections& args, int threads);

}  // namespace lengthwise

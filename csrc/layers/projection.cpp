// Linear layers on a few rows, as in decoding: y = x weightᵀ + bias.
//
// The time goes into reading the weights. A BLAS would first copy them into its own layout, so here
// they are read once, where they lie, and bf16 or int8 is widened on the way. A processor fetches
// several long streams much faster than one, so a tile's rows lie as far apart as its task allows.
#include "core/parallel.h"
#include "layers/layers.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace lengthwise {
namespace {

constexpr Index kFewestOutputs = 48;  // of a task

// Few enough that the threads share a layer evenly.
Index outputs_per_task(const Projections::Layer& layer, int threads) {
  return ceil_div(layer.size, kFewestOutputs * 4 * std::max(threads, 1)) * kFewestOutputs;
}

Index count_tasks(const Projections::Layer& layer, int threads) {
  return layer.size ? ceil_div(layer.size, outputs_per_task(layer, threads)) : 0;
}

inline Vec widen(const float* from) { return load(from); }
inline Vec widen(const Bfloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const IntVec bits = (IntVec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  using Halves = std::uint16_t __attribute__((vector_size(kLanes * sizeof(Bfloat16))));
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  const IntVec bits = __builtin_convertvector(halves, IntVec);
#endif
  return (Vec)(bits << 16);
}
inline Vec widen(const std::int8_t* from) {
  // GCC does not find these instructions for the portable form.
#if defined(__AVX512F__)
  const IntVec codes =
      (IntVec)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
#elif defined(__AVX2__)
  const IntVec codes = (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  const IntVec codes{from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(codes, Vec);
}

struct Plan {
  const Projections& args;
  Matrix x;  // in fp32
  int threads;
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : args_(plan.args), x_(plan.x), threads_(plan.threads) {}

  void run(Index task) {
    const Projections::Layer* layer = args_.layers.data();
    for (; task >= count_tasks(*layer, threads_); ++layer) task -= count_tasks(*layer, threads_);
    const Index size = outputs_per_task(*layer, threads_);
    const Index first = task * size, end = std::min(layer->size, first + size);
    if (layer->scales) return outputs<std::int8_t>(*layer, first, end);
    layer->weight.bf16 ? outputs<Bfloat16>(*layer, first, end) : outputs<float>(*layer, first, end);
  }

 private:
  // A tile's sums, its weights and one input fill the registers.
  static constexpr int kOutputs = kRegisters == 32 ? 6 : 3,
                       kInputs = kLanes == 4 && kRegisters == 16 ? 3 : 4;
  static constexpr int kStreams = 6;     // the outputs of a tile for a single input
  static constexpr Index kAhead = 1024;  // the bytes by which a prefetch leads its stream

  template <class Weight>
  void outputs(const Projections::Layer& layer, Index n, Index end) {
    const Index streams = args_.R == 1 ? kStreams : kOutputs;
    apart_ = (end - n) / streams;
    for (Index i = n; i < n + apart_; ++i) {
      args_.R == 1 ? tile<Weight, kStreams, 1>(layer, i, 0)
                   : inputs<Weight, kOutputs, kInputs>(layer, i, 0);
    }
    for (n += streams * apart_; n < end; ++n) inputs<Weight, 1, kInputs>(layer, n, 0);
  }

  template <class Weight, int Outputs, int Inputs>
  void inputs(const Projections::Layer& layer, Index n, Index row) {
    for (; row + Inputs <= args_.R; row += Inputs) tile<Weight, Outputs, Inputs>(layer, n, row);
    if constexpr (Inputs > 1) inputs<Weight, Outputs, Inputs - 1>(layer, n, row);
  }

  template <class Weight, int Outputs, int Inputs>
  void tile(const Projections::Layer& layer, Index n, Index row) {
    const Index stride = apart_ * layer.weight.strides[0], whole = args_.D / kLanes * kLanes;
    const Weight* weights =
        reinterpret_cast<const Weight*>(layer.weight.data) + n * layer.weight.strides[0];
    const Matrix x = x_.from_row(row);
    Vec total[Outputs][Inputs] = {};
    for (Index c = 0; c < whole; c += kLanes) {
      if (c * sizeof(Weight) % 64 == 0) {  // once for each cache line
#pragma GCC unroll 8
        for (int o = 0; o < Outputs; ++o)
          prefetch(weights + o * stride + c + kAhead / sizeof(Weight));
      }
      Vec w[Outputs];
#pragma GCC unroll 8
      for (int o = 0; o < Outputs; ++o) w[o] = widen(weights + o * stride + c);
#pragma GCC unroll 8
      for (int i = 0; i < Inputs; ++i) {
        Vec input = load(x[i] + c);
#pragma GCC unroll 8
        for (int o = 0; o < Outputs; ++o) total[o][i] += w[o] * input;
      }
    }
    float results[Outputs][Inputs];
#pragma GCC unroll 32
    for (int e = 0; e < Outputs * Inputs; ++e) {
      results[e / Inputs][e % Inputs] = sum(total[e / Inputs][e % Inputs]);
    }
    for (int o = 0; o < Outputs; ++o, n += apart_) {
      const float bias = layer.bias ? layer.bias(0, 0, 0, n).get() : 0.f;
      const float scale = layer.scales ? layer.scales(0, 0, 0, n).get() : 1.f;
      for (int i = 0; i < Inputs; ++i) {
        float y = results[o][i];
        for (Index c = whole; c < args_.D; ++c) y += float(weights[o * stride + c]) * x[i][c];
        layer.y(row + i, 0, 0, n).set(y * scale + bias);
      }
    }
  }

  const Projections& args_;
  const Matrix x_;
  const int threads_;
  Index apart_ = 0;  // the rows from one of a tile's outputs to the next
};

}  // namespace

void run(const Projections& args, int threads) {
  const Buffer x(args.R, args.D);
  for (Index row = 0; row < args.R; ++row) args.x(row).read(x[row], args.D);
  Index tasks = 0;
  for (const auto& layer : args.layers) tasks += count_tasks(layer, threads);
  run_tasks<Worker>(Plan{args, x, threads}, tasks, threads);
}

}  // namespace lengthwise

// y = x (scales ⊙ codes)ᵀ + bias for int8 codes and many rows, by integer multiplications.
//
// Each slice of a row of x is rounded to 16 bits, with its own scale. One instruction then
// multiplies twice as many pairs as an FMA does, and the sums are exact. A 32-bit lane holds two
// neighbouring channels, so those pairs are copied and transposed as if they were floats.
#include <cmath>

#include "core/parallel.h"
#include "layers/layers.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace lengthwise {
namespace {

constexpr Index kSlice = 512;  // channels: 512 · 128 · 32,767 is just below 2³¹
constexpr float kLargestCode = 32767;
constexpr Index kTokens = 256, kOutputs = 48;  // at a time

// In each lane, the sum of the products of its two halves.
inline IntVec pair_products(IntVec a, IntVec b) {
#if defined(__AVX512BW__)
  return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (IntVec)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// For each strip of tokens, a row for each pair of channels and a column for each token.
constexpr Index kStrip = std::max(kLine, 2 * kLanes);

struct Plan {
  const Int8Matmul& args;
  Index slices, pairs;  // of a row; the pairs are padded to a whole line
  Matrix strips;        // [strips · pairs, kStrip]
  Matrix steps;         // [slices, tokens]: what a code of 1 stands for
  Index parts;          // of the outputs
};

class Rounder {
 public:
  explicit Rounder(const Plan& plan) : plan_(plan), a_(plan.args) {}

  void run(Index strip) {
    rounded_.clear();
    for (Index i = 0; i < std::min(kStrip, a_.R - strip * kStrip); ++i) {
      const float* x = a_.x(strip * kStrip + i).borrow(spare_[0], a_.D);
      for (Index s = 0; s < plan_.slices; ++s) {
        const Index size = std::min(kSlice, padded(a_.D) - s * kSlice);
        plan_.steps[s][strip * kStrip + i] =
            round(rounded_[i] + s * kSlice / 2, x + s * kSlice, size);
      }
    }
    transpose(plan_.strips.from_row(strip * plan_.pairs), rounded_, kStrip, plan_.pairs);
  }

 private:
  // Returns the step. It is NaN if a value is not finite, and then so are that token's results.
  static float round(float* to, const float* x, Index n) {
    std::int32_t highest = 0;  // Without their signs, floats are in the order of their bits.
    for (Index c = 0; c < n; ++c) {
      std::int32_t bits;
      std::memcpy(&bits, x + c, sizeof bits);
      highest = std::max(highest, bits & 0x7fffffff);
    }
    float largest;
    std::memcpy(&largest, &highest, sizeof largest);
    if (!std::isfinite(largest)) return NAN;
    const float step = std::max(largest / kLargestCode, 1e-37f), inverse = 1.f / step;
    constexpr float kRound = 12582912.f;  // 1.5 · 2²³: adding it drops the fraction
    std::int16_t codes[kSlice];
    for (Index c = 0; c < n; ++c) codes[c] = std::int16_t(x[c] * inverse + kRound - kRound);
    std::memcpy(to, codes, n * sizeof *codes);
    return step;
  }

  const Plan& plan_;
  const Int8Matmul& a_;
  Buffer spare_{1, a_.D}, rounded_{kStrip, plan_.pairs};
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : plan_(plan), a_(plan.args), layer_(a_.layer) {}

  void run(Index task) {
    const Index first = task / plan_.parts * kTokens, tokens = std::min(kTokens, a_.R - first);
    const Index blocks = ceil_div(layer_.size, kOutputs), part = task % plan_.parts;
    for (Index b = blocks * part / plan_.parts; b < blocks * (part + 1) / plan_.parts; ++b) {
      const Index outputs = std::min(kOutputs, layer_.size - b * kOutputs);
      totals_.clear();
      for (Index s = 0; s < plan_.slices; ++s) add_slice(s, b * kOutputs, outputs, first, tokens);
      write(b * kOutputs, outputs, first, tokens);
    }
  }

 private:
  static constexpr int kRows = kRegisters == 32 ? 8 : kLanes == 8 ? 6 : 4;

  void add_slice(Index s, Index output, Index outputs, Index first, Index tokens) {
    const Index size = std::min(kSlice, a_.D - s * kSlice), stride = layer_.weight.strides[0];
    const auto* codes = reinterpret_cast<const std::int8_t*>(layer_.weight.data) + s * kSlice;
    for (Index n = 0; n < outputs; ++n) {
      // With an odd size, what follows in the last pair meets a zero of x.
      std::copy_n(codes + (output + n) * stride, size, weights_[n]);
    }
    for (Index t = 0; t < tokens; t += 2 * kLanes) {
      const Index strip = (first + t) / kStrip;
      const Matrix x = plan_.strips.from_row(strip * plan_.pairs + s * kSlice / 2);
      for (Index n = 0; n < outputs; n += kRows) {
        tile(n, t, x.from_column(t % kStrip), ceil_div(size, 2), plan_.steps[s] + first + t);
      }
    }
  }

  void tile(Index n, Index t, Matrix x, Index pairs, const float* steps) {
    IntVec sums[kRows][2] = {};
    for (Index p = 0; p < pairs; ++p) {
      const IntVec left = (IntVec)load(x[p]), right = (IntVec)load(x[p] + kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        std::int32_t pair;
        std::memcpy(&pair, weights_[n + i] + 2 * p, sizeof pair);
        sums[i][0] += pair_products(IntVec{} + pair, left);
        sums[i][1] += pair_products(IntVec{} + pair, right);
      }
    }
#pragma GCC unroll 16
    for (int e = 0; e < 2 * kRows; ++e) {
      float* total = totals_[n + e / 2] + t + e % 2 * kLanes;
      const Vec sum = __builtin_convertvector(sums[e / 2][e % 2], Vec);
      store(total, load(total) + sum * load(steps + e % 2 * kLanes));
    }
  }

  void write(Index output, Index outputs, Index first, Index tokens) {
    layer_.scales(0, 0, 0, output).read(factors_[0], outputs);
    if (layer_.bias) layer_.bias(0, 0, 0, output).read(factors_[1], outputs);
    transpose(rows_, totals_, kOutputs, padded(tokens));
    for (Index t = 0; t < tokens; ++t) {
      for (Index c = 0; c < kOutputs; c += kLanes) {
        store(rows_[t] + c, load(rows_[t] + c) * load(factors_[0] + c) + load(factors_[1] + c));
      }
      layer_.y(first + t, 0, 0, output).write(rows_[t], outputs);
    }
  }

  const Plan& plan_;
  const Int8Matmul& a_;
  const Projections::Layer& layer_;
  std::int16_t weights_[kOutputs][kSlice + 32] = {};  // an odd number of cache lines apart
  Buffer totals_{kOutputs, kTokens}, rows_{kTokens, kOutputs}, factors_{2, kOutputs};
};

}  // namespace

void run(const Int8Matmul& args, int threads) {
  const Index strips = ceil_div(args.R, kStrip), pairs = padded(padded(args.D) / 2);
  const Index slices = ceil_div(args.D, kSlice);
  const Buffer rounded(strips * pairs, kStrip), steps(slices, strips * kStrip);
  const Plan plan{args, slices, pairs, rounded, steps, std::max(threads, 1)};
  run_tasks<Rounder>(plan, strips, threads);
  run_tasks<Worker>(plan, ceil_div(args.R, kTokens) * plan.parts, threads);
}

}  // namespace lengthwise

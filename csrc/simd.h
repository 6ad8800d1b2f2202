// The vector type of this build, and the operations on rows of floats that the kernels share.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

namespace lengthwise {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = std::int32_t __attribute__((vector_size(kLanes * sizeof(float))));

// Working rows are zero-padded to whole cache lines, so no loop over them has a tail.
constexpr int kLine = 16;
constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index padded(Index n) { return ceil_div(n, kLine) * kLine; }

inline Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }
inline Vec splat(float x) { return x - Vec{}; }

namespace detail {

// Lanes of a are numbered from 0, and lanes of b from kLanes.
template <int... Lane>
inline Vec pick(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, IntVec{Lane...});
#endif
}

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int Step, int... I>
inline float sum(Vec x, std::integer_sequence<int, I...> lanes) {
  x += pick<(I ^ Step)...>(x, x);
  if constexpr (Step == 1) {
    return x[0];
  } else {
    return sum<Step / 2>(x, lanes);
  }
}

// Swaps the off-diagonal Step × Step blocks, then does the same inside every block.
template <int Step, int... I>
inline void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Step) continue;
    const Vec a = rows[i], b = rows[i | Step];
    rows[i] = pick<((I & Step) ? kLanes + I - Step : I)...>(a, b);
    rows[i | Step] = pick<((I & Step) ? kLanes + I : I + Step)...>(a, b);
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows, lanes);
}

}  // namespace detail

inline float sum(Vec x) { return detail::sum<kLanes / 2>(x, detail::Lanes{}); }
inline void transpose(Vec (&rows)[kLanes]) { detail::transpose<kLanes / 2>(rows, detail::Lanes{}); }

// exp(x) = 2ⁿ exp(r) with |r| <= ln(2) / 2, where a Taylor series of degree 7 is exact in fp32.
// Below the range of normal floats, -inf included, the result is 0.
inline Vec exp(Vec x) {
  constexpr float kLowest = -87.f, kHighest = 88.f, kLog2e = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRound = 12582912.f;  // 1.5 · 2²³: adding it leaves n in the low bits
  const IntVec vanishes = x < kLowest;
  x = vanishes ? Vec{} : x;
  x = x > kHighest ? splat(kHighest) : x;
  const Vec shifted = x * kLog2e + kRound, n = shifted - kRound;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + c;
  const Vec power = (Vec)((((IntVec)shifted + 127) & 0xff) << 23);
  return vanishes ? Vec{} : series * power;
}

// In the row functions, n is a multiple of kLanes.
inline float dot(const float* x, const float* y, Index n) {
  Vec total{};
  for (Index c = 0; c < n; c += kLanes) total += load(x + c) * load(y + c);
  return sum(total);
}

// out = a x
inline void scale(float* out, float a, const float* x, Index n) {
  for (Index c = 0; c < n; c += kLanes) store(out + c, a * load(x + c));
}

// out = a x + b y
inline void blend(float* out, float a, const float* x, float b, const float* y, Index n) {
  for (Index c = 0; c < n; c += kLanes) store(out + c, a * load(x + c) + b * load(y + c));
}

// out += a x
inline void add(float* out, float a, const float* x, Index n) { blend(out, a, x, 1.f, out, n); }

}  // namespace lengthwise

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

// Unlike memcpy, a store through this type can change only floats, so pointers stay in registers.
typedef Vec UnalignedVec __attribute__((aligned(alignof(float))));
inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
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

// Adds neighbouring rows into one, until each lane holds the sum of one row.
template <int Step, int... I>
inline Vec sums(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i += 2 * Step) {
    const Vec a = rows[i], b = rows[i + Step];
    rows[i] = pick<((I & Step) ? kLanes + I - Step : I)...>(a, b) +
              pick<((I & Step) ? kLanes + I : I + Step)...>(a, b);
  }
  if constexpr (2 * Step < kLanes) return sums<2 * Step>(rows, lanes);
  return rows[0];
}

template <int... I>
inline IntVec numbered(std::integer_sequence<int, I...>) {
  return IntVec{I...};
}

}  // namespace detail

// first, first + 1, and so on
inline IntVec lanes_from(int first) { return detail::numbered(detail::Lanes{}) + first; }
// Lane i is the sum of rows[i], which is overwritten.
inline Vec sums(Vec (&rows)[kLanes]) { return detail::sums<1>(rows, detail::Lanes{}); }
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

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }
inline Vec silu(Vec x) { return x * sigmoid(x); }
// The derivative of SiLU at x, given s = sigmoid(x).
inline Vec silu_slope(Vec x, Vec s) { return s + x * s * (1.f - s); }

// In the row functions, n is a multiple of kLanes.
inline float dot(const float* x, const float* y, Index n) {
  Vec even{}, odd{};
  Index c = 0;
  for (; c + 2 * kLanes <= n; c += 2 * kLanes) {
    even += load(x + c) * load(y + c);
    odd += load(x + c + kLanes) * load(y + c + kLanes);
  }
  if (c < n) even += load(x + c) * load(y + c);
  return sum(even + odd);
}

// For whole lines. On a short row, a call to memcpy would cost more than the copy.
inline void copy(float* out, const float* x, Index n) {
  for (Index c = 0; c < n; c += kLine) {
    for (int j = 0; j < kLine; j += kLanes) store(out + c + j, load(x + c + j));
  }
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

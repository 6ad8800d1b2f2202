// What the kernels of the suffix match take. There are at most K taps.
#pragma once

#include "core/sequence.h"

namespace lengthwise {

struct SuffixMatch {
  Index B, T, H, K, taps;
  Tensor x;     // [B, taps − 1 + T, H, K]
  Tensor gain;  // [taps, H, K]
};

struct SuffixMatchForward : SuffixMatch {
  Tensor u;  // [B, T, H, K]
};

struct SuffixMatchBackward : SuffixMatch {
  Tensor du, dx;
  Tensor d_gain;  // [B, taps, H, K], for the caller to sum
};

void run(const SuffixMatchForward& args, int threads);
void run(const SuffixMatchBackward& args, int threads);

}  // namespace lengthwise

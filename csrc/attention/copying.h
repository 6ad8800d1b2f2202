// What the kernels of the copy head's loss take. The T queries are the last of the S keys.
#pragma once

#include "attention/attention.h"

namespace lengthwise {

struct Copying {
  Index B, T, S, H, K, window;
  Tensor q, k;                             // [B, T or S, H, K]
  std::vector<std::int32_t> ids, targets;  // [B, S] and [B, T]
  Tensor log_sum, share;                   // [B, T, H]
};

struct CopyingForward : Copying {};

struct CopyingBackward : Copying {
  Tensor d_log_sum, d_share, dq, dk;
};

void run(const CopyingForward& args, int threads);
void run(const CopyingBackward& args, int threads);

}  // namespace lengthwise

// DLPack arrays to the views of CCQ's state. H, K and the sequences are already filled in.
#pragma once

#include "bindings/arrays.h"

namespace lengthwise {

inline Moments moments(const Ccq& a, const Array& second, const Array& first) {
  const Index N = a.sequences.size();
  return {float_rows(second, "second moments", {N, a.H, a.K * (a.K + 1) / 2}),
          float_rows(first, "first moments", {N, a.H, a.K})};
}

inline void read_moments(Ccq& a, const Array& second, const Array& first, const Integers& counts) {
  a.moments = moments(a, second, first);
  require(counts.shape(0) == a.sequences.size(), "the moments' count", "has the wrong shape");
  for (size_t n = 0; n < counts.shape(0); ++n) {
    require(counts(n) >= 0, "the moments' count", "is negative");
    a.counts.push_back(counts(n));
  }
}

inline void read_pending(CcqStep& a, const Array& pending) {
  a.slots = extent(pending, "pending keys", 2);
  require(a.slots > 0, "pending keys", "need a slot");
  a.pending = float_rows(pending, "pending keys", {Index(a.sequences.size()), a.H, a.slots, a.K});
}

}  // namespace lengthwise

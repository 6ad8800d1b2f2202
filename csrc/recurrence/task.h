// One task of the chunked recurrence: a sequence, a value head and a slab of its value columns.
#pragma once

#include "core/kernels.h"

namespace lengthwise {

// A chunk finishes with one panel of the state's value columns, while it is in cache, before the
// next.
constexpr Index kPanel = 64;

struct Columns {
  Index first, size;

  Index width() const { return padded(size); }
  Index panels() const { return ceil_div(size, kPanel); }
  Columns panel(Index p) const { return {first + p * kPanel, std::min(kPanel, size - p * kPanel)}; }
};

inline Index widest_slab(const Recurrence& args) {
  return ceil_div(ceil_div(args.V, kLine), args.slabs) * kLine;
}

struct Task {
  Task(const Recurrence& args, Index task)
      : n(task / (args.HV * args.slabs)),
        part(task % (args.HV * args.slabs)),
        head(part / args.slabs),
        sequence(args.sequences[n]),
        first_saved((sequence.batch * args.T + sequence.begin) / args.segment),
        end_saved((sequence.batch * args.T + sequence.end) / args.segment),
        K(args.K) {
    const Index lines = ceil_div(args.V, kLine), index = part % args.slabs;
    slab.first = lines * index / args.slabs * kLine;
    slab.size = std::min(args.V, lines * (index + 1) / args.slabs * kLine) - slab.first;
  }

  // Reads a panel of this head from states[index], or zeros if there are no such states.
  void read(Matrix to, const Tensor& states, Index index, Columns panel) const {
    const Index rows = states ? K : 0;
    for (Index r = 0; r < rows; ++r) states(index, head, r, panel.first).read(to[r], panel.size);
    for (Index r = rows; r < padded(K); ++r) std::fill_n(to[r], panel.width(), 0.f);
  }

  void write(const Tensor& states, Index index, Matrix from, Columns panel) const {
    if (!states) return;
    for (Index r = 0; r < K; ++r) states(index, head, r, panel.first).write(from[r], panel.size);
  }

  Index n, part, head;
  const Sequence& sequence;
  // This sequence's share of the saved states. The first is the state after its first segment.
  Index first_saved, end_saved;
  Index K;
  Columns slab;
};

}  // namespace lengthwise

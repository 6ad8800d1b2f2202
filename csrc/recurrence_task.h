// One task of the chunked recurrence: a sequence, a value head and a slab of its value columns.
#pragma once

#include "kernels.h"

namespace lengthwise {

// A chunk finishes with one panel of the state's columns, while it is in cache, before the next.
constexpr Index kPanel = 64;

struct Panel {
  Index column, size;
  Index width() const { return padded(size); }
};

inline Index most_panels(const Recurrence& args) {
  return ceil_div(ceil_div(ceil_div(args.V, kLine), args.slabs) * kLine, kPanel);
}

struct Task {
  Task(const Recurrence& args, Index task)
      : n(task / (args.HV * args.slabs)),
        part(task % (args.HV * args.slabs)),
        head(part / args.slabs),
        sequence(args.sequences[n]),
        first_saved((sequence.batch * args.T + sequence.begin) / kSegment),
        end_saved((sequence.batch * args.T + sequence.end) / kSegment),
        K(args.K) {
    const Index lines = ceil_div(args.V, kLine), slab = part % args.slabs;
    const Index end = std::min(args.V, lines * (slab + 1) / args.slabs * kLine);
    for (Index column = lines * slab / args.slabs * kLine; column < end; column += kPanel) {
      panels.push_back({column, std::min(kPanel, end - column)});
    }
  }

  // Reads a panel of this head from states[index], or zeros if there are no such states.
  void read(Matrix to, const Tensor& states, Index index, Panel panel) const {
    const Index rows = states ? K : 0;
    for (Index r = 0; r < rows; ++r) states(index, head, r, panel.column).read(to[r], panel.size);
    for (Index r = rows; r < padded(K); ++r) std::fill_n(to[r], panel.width(), 0.f);
  }

  void write(const Tensor& states, Index index, Matrix from, Panel panel) const {
    if (!states) return;
    for (Index r = 0; r < K; ++r) states(index, head, r, panel.column).write(from[r], panel.size);
  }

  Index n, part, head;
  const Sequence& sequence;
  // This sequence's share of the saved states. The first is the state after its first segment.
  Index first_saved, end_saved;
  Index K;
  std::vector<Panel> panels;
};

}  // namespace lengthwise

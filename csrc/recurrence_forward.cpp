// GLA and the gated delta rule, forward. For each chunk (see recurrence_chunk.h):
//
//   O = reads S + scores U        S' = carry S + writesᵀ U
#include "parallel.h"
#include "recurrence_chunk.h"
#include "recurrence_task.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const RecurrenceForward& args)
      : args_(args), chunk_(args), states_(most_panels(args) * chunk_.K, kPanel) {}

  void run(Index index) {
    const Task task(args_, index);
    for (size_t p = 0; p < task.panels.size(); ++p) {
      task.read(state(p), args_.initial, task.n, task.panels[p]);
    }
    Index saved = task.first_saved;
    for (Index c = 0; c < task.sequence.chunks(); ++c) {
      if (c > 0 && c % kSegmentChunks == 0) write_state(task, args_.saved, saved++);
      const Tokens next = task.sequence.chunk(c + 1);
      prepare(chunk_, args_, task.sequence.chunk(c), task.head, keys_t_);
      prefetch_inputs(args_, next, task.head);
      for (size_t p = 0; p < task.panels.size(); ++p) {
        run_panel(task.head, task.panels[p], state(p), next);
      }
    }
    write_state(task, args_.final, task.n);
    // A spare slot is never read, but an op must not return uninitialised memory.
    while (saved < task.end_saved) write_state(task, args_.saved, saved++);
  }

 private:
  Matrix state(Index panel) const { return states_.from_row(panel * chunk_.K); }

  void write_state(const Task& task, const Tensor& to, Index index) const {
    for (size_t p = 0; p < task.panels.size(); ++p) task.write(to, index, state(p), task.panels[p]);
  }

  void run_panel(Index head, Panel panel, Matrix state, const Tokens& next) {
    const Index width = panel.width();
    chunk_.tokens.read(chunk_.delta ? values_ : u_, args_.v, head, panel.size, panel.column);
    if (chunk_.delta) solve(chunk_, state, values_, u_, width);
    next.prefetch(args_.v, head, panel.size, panel.column);
    product(out_, Matrix(chunk_.reads), state, {kChunk, width, chunk_.K});
    product(out_, Matrix(chunk_.scores), u_, {kChunk, width, kChunk}, Plus{out_});
    chunk_.tokens.write(args_.o, out_, head, panel.size, panel.column);
    next.prefetch(args_.o, head, panel.size, panel.column);
    advance(chunk_, state, u_, state, width);
  }

  const RecurrenceForward& args_;
  Chunk chunk_;
  Buffer states_;
  Buffer keys_t_{chunk_.K, kChunk};
  Buffer values_{kChunk, kPanel}, u_{kChunk, kPanel}, out_{kChunk, kPanel};
};

}  // namespace

void run(const RecurrenceForward& args, int threads) {
  run_tasks<Worker>(args, args.tasks(), threads);
}

}  // namespace lengthwise

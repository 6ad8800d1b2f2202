// GLA and the gated delta rule, backward. Segments are visited last to first. Each recomputes its
// chunks' states from the one saved at its start, and then walks them in reverse:
//
//   dU = scoresᵀ dO + writes dS'
//   dV = dU for GLA; the delta rule solves the transposed system, and stacks dV below dO as X
//   d reads = X Sᵀ      d scores = X Uᵀ      d writes = U dS'ᵀ      d carry = Σ_v dS' ⊙ S
//   dS = carry dS' + readsᵀ X
#include "parallel.h"
#include "recurrence_chunk.h"
#include "recurrence_task.h"

namespace lengthwise {
namespace {

// A chunk of the current segment, with what the forward pass made of the current panel.
struct Step {
  explicit Step(const Recurrence& args) : chunk(args), d(chunk), state(chunk.K, kPanel) {}

  Chunk chunk;
  ChunkGradients d;
  Buffer state;
  Buffer values{kChunk, kPanel}, u{kChunk, kPanel};
};

class Worker {
 public:
  explicit Worker(const RecurrenceBackward& args) : args_(args), K_(padded(args.K)) {
    const Index count = std::min<Index>(kSegmentChunks, ceil_div(args.T, kChunk));
    steps_.reserve(count);
    for (Index c = 0; c < count; ++c) steps_.emplace_back(args);
  }

  void run(Index index) {
    const Task task(args_, index);
    for (size_t p = 0; p < task.panels.size(); ++p) {
      task.read(d_state(p), args_.d_final, task.n, task.panels[p]);
    }
    for (Index s = ceil_div(task.sequence.chunks(), kSegmentChunks) - 1; s >= 0; --s) {
      run_segment(task, s);
    }
    for (size_t p = 0; p < task.panels.size(); ++p) {
      task.write(args_.d_initial, task.n, d_state(p), task.panels[p]);
    }
  }

 private:
  Matrix d_state(Index panel) const { return d_states_.from_row(panel * K_); }

  void run_segment(const Task& task, Index segment) {
    const Index first = segment * kSegmentChunks;
    const Index count = std::min<Index>(kSegmentChunks, task.sequence.chunks() - first);
    for (Index c = 0; c < count; ++c) {
      if (c + 1 < count) prefetch_inputs(args_, task.sequence.chunk(first + c + 1), task.head);
      prepare(steps_[c].chunk, args_, task.sequence.chunk(first + c), task.head, keys_t_);
      steps_[c].d.clear();
    }
    for (size_t p = 0; p < task.panels.size(); ++p) {
      const Panel panel = task.panels[p];
      if (segment == 0) {
        task.read(steps_[0].state, args_.initial, task.n, panel);
      } else {
        task.read(steps_[0].state, args_.saved, task.first_saved + segment - 1, panel);
      }
      recompute(count, task.head, panel);
      for (Index c = count - 1; c >= 0; --c) {
        if (c > 0)
          steps_[c - 1].chunk.tokens.prefetch(args_.d_o, task.head, panel.size, panel.column);
        reverse(steps_[c], task.head, panel, d_state(p));
      }
    }
    for (Index c = 0; c < count; ++c) write_gradients(steps_[c], task.part);
  }

  void recompute(Index count, Index head, Panel panel) {
    for (Index c = 0; c < count; ++c) {
      Step& step = steps_[c];
      const Chunk& chunk = step.chunk;
      const bool last = c + 1 == count;
      chunk.tokens.read(chunk.delta ? step.values : step.u, args_.v, head, panel.size,
                        panel.column);
      if (!last) steps_[c + 1].chunk.tokens.prefetch(args_.v, head, panel.size, panel.column);
      if (chunk.delta) solve(chunk, step.state, step.values, step.u, panel.width());
      if (!last) advance(chunk, step.state, step.u, steps_[c + 1].state, panel.width());
    }
  }

  void reverse(Step& step, Index head, Panel panel, Matrix d_state) {
    const Chunk& chunk = step.chunk;
    ChunkGradients& d = step.d;
    const Index width = panel.width(), stacked = chunk.stacked;
    const Matrix d_o = x_, dv = x_.from_row(kChunk);

    chunk.tokens.read(d_o, args_.d_o, head, panel.size, panel.column);
    chunk.tokens.prefetch(args_.dv, head, panel.size, panel.column);
    product(dv, Matrix(chunk.writes), d_state, {kChunk, width, K_});
    product(dv, Transposed{chunk.scores}, d_o, {kChunk, width, kChunk}, Plus{dv});
    for (int j = kChunk - 1; chunk.delta && j >= 0; --j) {
      const Matrix below{chunk.scores[kChunk + j + 1] + j, chunk.scores.stride};
      add_row_product(dv.from_row(j), Transposed{below}, dv.from_row(j + 1), width, kChunk - 1 - j);
      d.beta[0][j] += dot(dv[j], step.values[j], width);
      scale(dv[j], chunk.beta[j], dv[j], width);
    }
    chunk.tokens.write(args_.dv, dv, head, panel.size, panel.column);

    transpose(x_t_, x_, stacked, width);
    transpose(u_t_, step.u, kChunk, width);
    product(d.reads_t, Matrix(step.state), x_t_, {K_, stacked, width}, Plus{d.reads_t});
    product(d.writes_t, d_state, u_t_, {K_, kChunk, width}, Plus{d.writes_t});
    product(d.scores, Matrix(x_), u_t_, {stacked, kChunk, width}, Plus{d.scores});
    for (Index r = 0; r < K_; ++r) d.carry[0][r] += dot(d_state[r], step.state[r], width);
    product(d_state, Transposed{chunk.reads}, x_, {K_, width, stacked},
            PlusScaledRows{d_state, chunk.carry[0]});
  }

  void write_gradients(Step& step, Index part) {
    const Chunk& chunk = step.chunk;
    const Tokens& tokens = chunk.tokens;
    tokens.prefetch(args_.dq, part, args_.K);
    tokens.prefetch(args_.dk, part, args_.K);
    transpose(d_inputs_, step.d.reads_t, K_, chunk.stacked);
    transpose(d_writes_, step.d.writes_t, K_, kChunk);
    if (args_.per_channel) {
      differentiate_channel_decay(chunk, step.d, args_.scale, d_writes_, d_inputs_, dg_);
      tokens.write(args_.dg, dg_, part, args_.K);
    } else {
      differentiate_head_decay(chunk, step.d, d_writes_, d_inputs_, dg_[0]);
      tokens.write_scalars(args_.dg, dg_[0], part);
    }
    tokens.write(args_.dq, d_inputs_, part, args_.K);
    tokens.write(args_.dk, d_inputs_.from_row(kChunk), part, args_.K);
    if (chunk.delta) tokens.write_scalars(args_.dbeta, step.d.beta[0], part);
  }

  const RecurrenceBackward& args_;
  const Index K_;
  std::vector<Step> steps_;
  Buffer d_states_{most_panels(args_) * K_, kPanel};
  Buffer keys_t_{K_, kChunk};
  Buffer x_{2 * kChunk, kPanel}, x_t_{kPanel, 2 * kChunk}, u_t_{kPanel, kChunk};
  Buffer d_inputs_{2 * kChunk, K_}, d_writes_{kChunk, K_}, dg_{kChunk, K_};
};

}  // namespace

void run(const RecurrenceBackward& args, int threads) {
  run_tasks<Worker>(args, args.tasks(), threads);
}

}  // namespace lengthwise

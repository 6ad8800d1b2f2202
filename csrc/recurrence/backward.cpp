// GLA and the gated delta rule, backward. Segments are visited last to first. Each recomputes its
// chunks' states from the one saved at its start, and then walks them in reverse:
//
//   dE = scoresᵀ dO + writes dS'
//   dV = dE for GLA; the delta rule has dV = solverᵀ dE, and stacks it below dO as X
//   d reads = X Sᵀ      d scores = X Eᵀ      d writes = E dS'ᵀ      d carry = Σ_v dS' ⊙ S
//   dS = carry dS' + readsᵀ X
//
// S and dS are held transposed, V × K, which is how all but one of these products read them.
#include "core/parallel.h"
#include "recurrence/chunk.h"
#include "recurrence/task.h"

namespace lengthwise {
namespace {

// A chunk of the current segment.
struct Step {
  explicit Step(const Recurrence& args) : chunk(args), errors(kChunk, widest_slab(args)) {}

  Chunk chunk;
  Buffer errors;
};

class Worker {
 public:
  explicit Worker(const RecurrenceBackward& args) : args_(args) {
    steps_.reserve(most_steps_);
    for (Index c = 0; c < most_steps_; ++c) steps_.emplace_back(args);
  }

  void run(Index index) {
    const Task task(args_, index);
    read_state(d_state_, task, args_.d_final, task.n);
    for (Index s = ceil_div(task.sequence.length(), args_.segment) - 1; s >= 0; --s) {
      run_segment(task, s);
    }
    for (Index p = 0; args_.d_initial && p < task.slab.panels(); ++p) {
      const Columns panel = task.slab.panel(p);
      transpose(panel_, d_state_.from_row(p * kPanel), panel.width(), K_);
      task.write(args_.d_initial, task.n, panel_, panel);
    }
  }

 private:
  Matrix state(Index step) const { return states_.from_row(step * V_); }

  void read_state(Matrix to, const Task& task, const Tensor& from, Index index) {
    for (Index p = 0; p < task.slab.panels(); ++p) {
      const Columns panel = task.slab.panel(p);
      task.read(panel_, from, index, panel);
      transpose(to.from_row(p * kPanel), panel_, K_, panel.width());
    }
  }

  void run_segment(const Task& task, Index segment) {
    const Index per_segment = args_.segment / kChunk, first = segment * per_segment;
    const Index count = std::min(per_segment, task.sequence.chunks() - first);
    if (segment == 0) {
      read_state(state(0), task, args_.initial, task.n);
    } else {
      read_state(state(0), task, args_.saved, task.first_saved + segment - 1);
    }
    for (Index c = 0; c < count; ++c) {
      Chunk& chunk = steps_[c].chunk;
      read_inputs(chunk, args_, task.sequence.chunk(first + c), task.head);
      chunk.tokens.read(steps_[c].errors, args_.v, task.head, task.slab.size, task.slab.first);
      const bool last = c + 1 == count;
      last ? expect_gradients(task, chunk.tokens) : expect_inputs(task, first + c + 1);
      prepare(chunk, args_, task.head, keys_t_);
      if (last) break;
      product(state(c + 1), Transposed{steps_[c].errors}, chunk.writes,
              {task.slab.width(), K_, kChunk}, PlusScaledColumns{state(c), chunk.carry[0]});
    }
    for (Index c = count - 1; c >= 0; --c) {
      if (c > 0) {
        expect_gradients(task, steps_[c - 1].chunk.tokens);
      } else if (segment > 0) {
        expect_inputs(task, first - per_segment);
      }
      reverse(task, steps_[c], state(c));
      write_gradients(steps_[c].chunk, task.part);
    }
  }

  void expect_inputs(const Task& task, Index chunk) const {
    const Tokens tokens = task.sequence.chunk(chunk);
    PrefetchQueue::own().clear();
    prefetch_inputs(args_, tokens, task.head);
    tokens.prefetch(args_.v, task.head, task.slab.size, task.slab.first);
  }

  void expect_gradients(const Task& task, const Tokens& tokens) const {
    PrefetchQueue::own().clear();
    tokens.prefetch(args_.d_o, task.head, task.slab.size, task.slab.first);
    tokens.prefetch(args_.dv, task.head, task.slab.size, task.slab.first);
    tokens.prefetch(args_.dq, task.part, args_.K);
    tokens.prefetch(args_.dk, task.part, args_.K);
    tokens.prefetch(args_.dg, task.part, args_.per_channel ? args_.K : 1);
    tokens.prefetch(args_.dbeta, task.part, 1);
  }

  void reverse(const Task& task, const Step& step, Matrix state) {
    transpose(keys_t_, step.chunk.writes, kChunk, K_);
    for (Buffer* buffer : {&d_.reads, &d_.writes, &d_.scores, &d_.carry}) buffer->clear();
    for (Index p = 0; p < task.slab.panels(); ++p) {
      const Index at = p * kPanel;
      reverse_panel(step.chunk, task.head, task.slab.panel(p), step.errors.from_column(at),
                    state.from_row(at), d_state_.from_row(at));
    }
  }

  void reverse_panel(const Chunk& chunk, Index head, Columns panel, Matrix errors, Matrix state,
                     Matrix d_state) {
    const Index width = panel.width(), stacked = chunk.stacked;
    const Matrix d_o = x_, dv = x_.from_row(kChunk), d_errors = chunk.delta ? d_errors_ : dv;

    chunk.tokens.read(d_o, args_.d_o, head, panel.size, panel.first);
    product(columns_, d_state, keys_t_, {width, kChunk, K_});
    transpose(d_errors, columns_, width, kChunk);
    product(d_errors, LowerTransposed{chunk.scores}, d_o, {kChunk, width, kChunk}, Plus{d_errors});
    if (chunk.delta) product(dv, LowerTransposed{chunk.solver}, d_errors, {kChunk, width, kChunk});
    chunk.tokens.write(args_.dv, dv, head, panel.size, panel.first);

    transpose(columns_, errors, kChunk, width);
    product(d_.scores, Matrix(x_), columns_, {stacked, kChunk, width}, Plus{d_.scores});
    product(d_.reads, Matrix(x_), state, {stacked, K_, width}, Plus{d_.reads});
    add_column_dots(d_.carry[0], d_state, state, width, K_);
    product(d_.writes, errors, d_state, {kChunk, K_, width}, Plus{d_.writes});
    product(d_state, Transposed{x_}, chunk.reads, {width, K_, stacked},
            PlusScaledColumns{d_state, chunk.carry[0]});
  }

  void write_gradients(const Chunk& chunk, Index part) {
    const Tokens& tokens = chunk.tokens;
    if (args_.per_channel) {
      differentiate_channel_decay(chunk, d_, args_.scale);
      tokens.write(args_.dg, d_.g, part, args_.K);
    } else {
      differentiate_head_decay(chunk, d_);
      tokens.write_scalars(args_.dg, d_.g[0], part);
    }
    tokens.write(args_.dq, d_.reads, part, args_.K);
    tokens.write(args_.dk, d_.reads.from_row(kChunk), part, args_.K);
    if (chunk.delta) tokens.write_scalars(args_.dbeta, d_.beta, part);
  }

  const RecurrenceBackward& args_;
  const Index K_ = padded(args_.K), V_ = widest_slab(args_);
  const Index most_steps_ = ceil_div(std::min(args_.segment, args_.T), kChunk);
  std::vector<Step> steps_;
  ChunkGradients d_{K_};
  Buffer states_{most_steps_ * V_, K_}, d_state_{V_, K_};
  Buffer panel_{K_, kPanel}, keys_t_{K_, kChunk}, columns_{kPanel, kChunk};
  Buffer x_{2 * kChunk, kPanel}, d_errors_{kChunk, kPanel};
};

}  // namespace

void run(const RecurrenceBackward& args, int threads) {
  run_tasks<Worker>(args, args.tasks(), threads);
}

}  // namespace lengthwise

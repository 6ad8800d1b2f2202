// GLA and the gated delta rule, one token, in place:
//
//   u = v for GLA, and β (v − (exp(g) k) S) for the delta rule
//   S = exp(g) S + kᵀ u        o = scale q S
//
// The state comes from memory once. The delta rule's second visit finds it in cache.
#include <cmath>

#include "kernels.h"
#include "parallel.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const RecurrenceStep& args) : args_(args) {}

  void run(Index task) {
    const Index n = task / args_.HV, head = task % args_.HV, K = args_.K, V = args_.V;
    if (args_.sequences[n].length() == 0) return;
    float *q = keys_[0], *k = keys_[1], *decay = keys_[2], *u = values_[0], *out = values_[1];
    args_.q(n, 0, args_.key_head(head)).read(q, K);
    args_.k(n, 0, args_.key_head(head)).read(k, K);
    args_.v(n, 0, head).read(u, V);
    if (args_.per_channel) {
      args_.g(n, 0, head).read(decay, K);
      for (Index c = 0; c < K; c += kLanes) store(decay + c, exp(load(decay + c)));
    } else {
      std::fill_n(decay, K, std::exp(args_.g(n, 0, head).get()));
    }

    const Matrix state{args_.state(n, head).floats(), args_.state.strides[2]};
    Index r;
    if (args_.beta) {
      std::fill_n(out, padded(V), 0.f);
      for (r = 0; r + kRows <= K; r += kRows) recall<kRows>(state, r);
      for (; r < K; ++r) recall<1>(state, r);
      const float beta = args_.beta(n, 0, head).get();
      blend(u, beta, u, -beta * decay[0], out, padded(V));
    }
    std::fill_n(out, padded(V), 0.f);
    for (r = 0; r + kRows <= K; r += kRows) update<kRows>(state, r);
    for (; r < K; ++r) update<1>(state, r);
    scale(out, args_.scale, out, padded(V));
    args_.o(n, 0, head).write(out, V);
  }

 private:
  static constexpr int kRows = 4;

  // out += k S, over Rows rows of the state. Its rows are not padded, so the compiler vectorises.
  template <int Rows>
  void recall(Matrix state, Index r) {
    float* __restrict out = values_[1];
    float k[Rows];
    std::copy_n(keys_[1] + r, Rows, k);
    for (Index c = 0, V = args_.V; c < V; ++c) {
      float total = 0;
      for (int i = 0; i < Rows; ++i) total += k[i] * state[r + i][c];
      out[c] += total;
    }
  }

  template <int Rows>
  void update(Matrix state, Index r) {
    const float* u = values_[0];
    float* out = values_[1];
    float q[Rows], k[Rows], decay[Rows];
    std::copy_n(keys_[0] + r, Rows, q);
    std::copy_n(keys_[1] + r, Rows, k);
    std::copy_n(keys_[2] + r, Rows, decay);
    const Index V = args_.V;
    Index c = 0;
    for (; c + kLanes <= V; c += kLanes) {
      const Vec written = load(u + c);
      Vec total{};
      for (int i = 0; i < Rows; ++i) {
        const Vec s = decay[i] * load(state[r + i] + c) + k[i] * written;
        store(state[r + i] + c, s);
        total += q[i] * s;
      }
      store(out + c, load(out + c) + total);
    }
    for (; c < V; ++c) {
      for (int i = 0; i < Rows; ++i) {
        state[r + i][c] = decay[i] * state[r + i][c] + k[i] * u[c];
        out[c] += q[i] * state[r + i][c];
      }
    }
  }

  const RecurrenceStep& args_;
  Buffer keys_{3, args_.K};    // q, k and exp(g)
  Buffer values_{2, args_.V};  // u and the output
};

}  // namespace

void run(const RecurrenceStep& args, int threads) {
  run_tasks<Worker>(args, args.tasks(), threads);
}

}  // namespace lengthwise

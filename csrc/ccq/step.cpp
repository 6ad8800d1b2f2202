// The curvature-conditioned query, one token, in place. With P the keys still pending:
//
//   q −= λ ((M q + Pᵀ P q) / t − μ (μ·q))        once for each step
//
// A key waits in P until the last slot fills, and then all join M together. Adding them one at a
// time would drift, and this way most steps only read M.
#include "ccq/covariance.h"
#include "core/parallel.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const CcqStep& args) : args_(args), K_(padded(args.K)) {}

  void run(Index task) {
    const Index n = task / args_.H, head = task % args_.H, K = args_.K;
    if (args_.sequences[n].length() == 0) return;
    const Index slot = args_.counts[n] % args_.slots;
    float *q = rows_[0], *slope = rows_[1], *total = rows_[2], *block = rows_[3];
    float* second = args_.moments.second(n, head).floats();

    args_.q(n, 0, head).read(q, K);
    normalize(q, K_);
    for (Index s = 0; s < slot; ++s) args_.pending(n, head, s).read(keys_[s], K);
    args_.k(n, 0, head).read(keys_[slot], K);
    normalize(keys_[slot], K_);

    std::fill_n(block, K_, 0.f);
    for (Index s = 0; s <= slot; ++s) add(block, 1.f, keys_[s], K_);
    args_.moments.first(n, head).read(total, K);
    add(total, 1.f, block, K_);

    const float share = 1.f / float(args_.counts[n] + 1);
    for (Index step = 0; step < args_.steps; ++step) {
      multiply(slope, second, q);
      for (Index s = 0; s <= slot; ++s) add(slope, dot(keys_[s], q, K_), keys_[s], K_);
      if (args_.centered) add(slope, -share * dot(total, q, K_), total, K_);
      blend(q, -share * args_.strength(n, 0, head).get(), slope, 1.f, q, K_);
    }
    args_.out(n, 0, head).write(q, K);

    if (slot + 1 < args_.slots) {
      args_.pending(n, head, slot).write(keys_[slot], K);
      return;
    }
    absorb(second, block);
    args_.moments.first(n, head).write(total, K);
    for (Index s = 0; s < slot; ++s) std::fill_n(args_.pending(n, head, s).floats(), K, 0.f);
  }

 private:
  // out = M q. Each stored row serves as a row of M and as a column.
  void multiply(float* out, const float* row, const float* q) const {
    std::fill_n(out, K_, 0.f);
    for (Index i = 0; i < args_.K; row += ++i) {
      const float qi = q[i];
      Vec across{};
      Index j = 0;
      for (; j + kLanes <= i; j += kLanes) {
        const Vec m = load(row + j);
        across += m * load(q + j);
        store(out + j, load(out + j) + qi * m);
      }
      float total = sum(across) + row[i] * qi;
      for (; j < i; ++j) {
        total += row[j] * q[j];
        out[j] += qi * row[j];
      }
      out[i] += total;
    }
  }

  // M += Pᵀ P. `block` is working memory for one row.
  void absorb(float* row, float* block) const {
    for (Index i = 0; i < args_.K; row += ++i) {
      const Index width = padded(i + 1);
      std::fill_n(block, width, 0.f);
      add_row_product({block, 0}, Transposed{{keys_[0] + i, keys_.stride}}, keys_, width,
                      args_.slots);
      for (Index j = 0; j <= i; ++j) row[j] += block[j];
    }
  }

  const CcqStep& args_;
  const Index K_;
  Buffer rows_{4, K_}, keys_{args_.slots, K_};
};

}  // namespace

void run(const CcqStep& args, int threads) { run_tasks<Worker>(args, args.tasks(), threads); }

}  // namespace lengthwise

// The curvature-conditioned query, backward, with no saved moments. Σ is symmetric, so with e the
// gradient of the output, a first sweep is the forward pass applied to e:
//
//   dqᵢ = eᵢ − λᵢ Σᵢ eᵢ        dλᵢ = −qᵢ · Σᵢ eᵢ
//
// A second sweep runs in reverse. With wᵢ = −λᵢ eᵢ / tᵢ:
//
//   dkⱼ = Gⱼ kⱼ + hⱼ      Gⱼ = Σ_{i>=j} wᵢ qᵢᵀ + qᵢ wᵢᵀ      hⱼ = −Σ_{i>=j} (μᵢ·qᵢ) wᵢ + (μᵢ·wᵢ) qᵢ
//
// G and h start from the gradient of the final moments and end as that of the initial ones. A
// stored element off the diagonal stands for two of the matrix, so G is that gradient with its
// diagonal doubled.
#include "ccq/covariance.h"
#include "core/parallel.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const CcqBackward& args) : args_(args), K_(padded(args.K)) {}

  void run(Index task) {
    const Index n = task / args_.H, head = task % args_.H;
    const Sequence& sequence = args_.sequences[n];
    along_mean_.resize(sequence.length());
    covariance_.start(n, head);
    for (Index c = 0; c < sequence.chunks(); ++c) {
      read(sequence.chunk(c), head);
      prefetch(sequence.chunk(c + 1), head, args_.dq);
      differentiate_queries(head, c * kChunk);
    }
    d_moments_.read(args_.d_final, n, head, 2.f);
    for (Index c = sequence.chunks() - 1; c >= 0; --c) {
      read(sequence.chunk(c), head);
      if (c > 0) prefetch(sequence.chunk(c - 1), head, args_.dk);
      differentiate_keys(head, c * kChunk, args_.counts[n]);
    }
    d_moments_.write(args_.d_initial, n, head, 0.5f);
  }

 private:
  void read(const Tokens& tokens, Index head) {
    tokens_ = tokens;
    q_.read(tokens, args_.q, head);
    k_.read(tokens, args_.k, head);
    tokens.read(e_, args_.d_out, head, args_.K);
    tokens.read_scalars(strength_, args_.strength, head);
  }

  void prefetch(const Tokens& tokens, Index head, const Tensor& result) const {
    PrefetchQueue::own().clear();
    for (const Tensor* tensor : {&args_.q, &args_.k, &args_.d_out, &result}) {
      tokens.prefetch(*tensor, head, args_.K);
    }
  }

  void differentiate_queries(Index head, Index first) {
    covariance_.apply(d_, e_, k_.rows, tokens_.count);
    float d_strength[kChunk];
    for (int i = 0; i < tokens_.count; ++i) {
      d_strength[i] = -dot(q_.rows[i], d_[i], K_);
      blend(d_[i], -strength_[i], d_[i], 1.f, e_[i], K_);
      const float* mean = covariance_.means()[i];
      along_mean_[first + i] = {dot(mean, q_.rows[i], K_), dot(mean, e_[i], K_)};
    }
    q_.differentiate(d_);
    tokens_.write(args_.dq, d_, head, args_.K);
    tokens_.write_scalars(args_.d_strength, d_strength, head);
  }

  void differentiate_keys(Index head, Index first, Index earlier) {
    const Matrix qw = stack_, wq = stack_.from_row(kChunk), G = d_moments_.second;
    block_.clear();
    for (int i = kChunk - 1; i >= 0; --i) {
      const float weight = -strength_[i] / float(earlier + first + i + 1);
      scale(wq[i], weight, e_[i], K_);
      std::copy_n(q_.rows[i], K_, qw[i]);
      std::copy_n(q_.rows[i], K_, wq[kChunk + i]);
      if (args_.centered && i < tokens_.count) {
        add(block_[0], -along_mean_[first + i].q, wq[i], K_);
        add(block_[0], -along_mean_[first + i].e * weight, qw[i], K_);
      }
      blend(d_[i], 1.f, d_moments_.first[0], 1.f, block_[0], K_);
    }
    add(d_moments_.first[0], 1.f, block_[0], K_);

    transpose(keys_t_, k_.rows, kChunk, K_);
    product(scores_, qw, keys_t_, {2 * kChunk, kChunk, K_});
    for (int row = 0; row < 2 * kChunk; ++row) {
      std::fill(scores_[row] + row % kChunk + 1, scores_[row] + kChunk, 0.f);
    }
    product(d_, Matrix(k_.rows), G, {kChunk, K_, K_}, Plus{d_});
    product(d_, Transposed{scores_}, wq, {kChunk, K_, 2 * kChunk}, Plus{d_});
    product(G, Transposed{qw}, wq, {K_, K_, 2 * kChunk}, Plus{G});
    k_.differentiate(d_);
    tokens_.write(args_.dk, d_, head, args_.K);
  }

  struct AlongMean {
    float q, e;
  };

  const CcqBackward& args_;
  const Index K_;
  Covariance covariance_{args_};
  DenseMoments d_moments_{args_.K};
  std::vector<AlongMean> along_mean_;  // μ·q and μ·e for each token, from the first sweep
  Tokens tokens_;
  float strength_[kChunk];
  UnitRows q_{args_.K}, k_{args_.K};
  Buffer e_{kChunk, K_}, d_{kChunk, K_};
  Buffer stack_{3 * kChunk, K_};  // q, w and q again: both orders of the pair are views of it
  Buffer keys_t_{K_, kChunk}, scores_{2 * kChunk, kChunk}, block_{1, K_};
};

}  // namespace

void run(const CcqBackward& args, int threads) { run_tasks<Worker>(args, args.tasks(), threads); }

}  // namespace lengthwise

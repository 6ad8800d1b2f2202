// The curvature-conditioned query, backward, with no saved moments. The forward pass takes x⁰ = q
// to xⁿ in n steps, and eˢ is the gradient of xˢ. Σ is symmetric, so a first sweep takes the same
// steps from the output's gradient eⁿ:
//
//   eˢ = eˢ⁺¹ − λ Σ eˢ⁺¹        dq = e⁰        dλ = −n q · Σ e¹
//
// A second sweep runs in reverse. With w = −λ eˢ⁺¹ / t and x = xˢ, and sums over the steps too:
//
//   dkⱼ = Gⱼ kⱼ + hⱼ      Gⱼ = Σ_{i>=j} wᵢ xᵢᵀ + xᵢ wᵢᵀ      hⱼ = −Σ_{i>=j} (μᵢ·xᵢ) wᵢ + (μᵢ·wᵢ) xᵢ
//
// G and h start from the gradient of the final moments and end as that of the initial ones. A
// stored element off the diagonal stands for two of the matrix, so G is that gradient with its
// diagonal doubled.
#include <optional>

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
    along_mean_.resize(sequence.length() * args_.steps);
    if (args_.steps > 1) between_.emplace(sequence.chunks() * 2 * (args_.steps - 1) * kChunk, K_);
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

  // xˢ and eˢ⁺¹, which meet in step s, for the chunk that starts at token `first`.
  Matrix x(Index first, Index s) const { return s == 0 ? Matrix(q_.rows) : kept(first, 2 * s - 2); }
  Matrix e(Index first, Index s) const {
    return s == args_.steps - 1 ? Matrix(e_) : kept(first, 2 * s + 1);
  }
  Matrix kept(Index first, Index slot) const {
    return between_->from_row(first * 2 * (args_.steps - 1) + slot * kChunk);
  }

  void differentiate_queries(Index head, Index first) {
    const Index steps = args_.steps;
    covariance_.enter(k_.rows, tokens_.count);
    for (Index s = 1; s < steps; ++s) covariance_.descend(x(first, s), x(first, s - 1), strength_);
    for (Index s = steps - 1; s >= 0; --s) {
      covariance_.descend(s == 0 ? Matrix(d_) : e(first, s - 1), e(first, s), strength_);
    }
    covariance_.leave();

    float d_strength[kChunk];
    for (int i = 0; i < tokens_.count; ++i) {
      d_strength[i] = -float(steps) * dot(q_.rows[i], covariance_.slope()[i], K_);
      const float* mean = covariance_.means()[i];
      for (Index s = 0; args_.centered && s < steps; ++s) {
        along_mean_[(first + i) * steps + s] = {dot(mean, x(first, s)[i], K_),
                                                dot(mean, e(first, s)[i], K_)};
      }
    }
    q_.differentiate(d_);
    tokens_.write(args_.dq, d_, head, args_.K);
    tokens_.write_scalars(args_.d_strength, d_strength, head);
  }

  void differentiate_keys(Index head, Index first, Index earlier) {
    const Matrix G = d_moments_.second;
    float weights[kChunk];
    block_.clear();
    for (int i = kChunk - 1; i >= 0; --i) {
      weights[i] = -strength_[i] / float(earlier + first + i + 1);
      for (Index s = 0; args_.centered && i < tokens_.count && s < args_.steps; ++s) {
        const AlongMean along = along_mean_[(first + i) * args_.steps + s];
        add(block_[0], -along.x * weights[i], e(first, s)[i], K_);
        add(block_[0], -along.e * weights[i], x(first, s)[i], K_);
      }
      blend(d_[i], 1.f, d_moments_.first[0], 1.f, block_[0], K_);
    }
    add(d_moments_.first[0], 1.f, block_[0], K_);
    product(d_, Matrix(k_.rows), G, {kChunk, K_, K_}, Plus{d_});

    for (Index s = 0; s < args_.steps; ++s) {
      for (int i = 0; i < kChunk; ++i) {
        scale(w_[s * kChunk + i], weights[i], e(first, s)[i], K_);
        std::copy_n(x(first, s)[i], K_, x_[s * kChunk + i]);
      }
    }
    transpose(keys_t_, k_.rows, kChunk, K_);
    add_from_own_chunk(x_, w_);
    add_from_own_chunk(w_, x_);
    product(half_, Transposed{x_}, w_, {K_, K_, stacked_});
    add_symmetrized(G, half_, K_);
    k_.differentiate(d_);
    tokens_.write(args_.dk, d_, head, args_.K);
  }

  // dkⱼ += Σ_{i>=j} (aᵢ·kⱼ) bᵢ, over the tokens of this chunk and all steps.
  void add_from_own_chunk(Matrix a, Matrix b) {
    product(scores_, a, keys_t_, {stacked_, kChunk, K_});
    for (Index row = 0; row < stacked_; ++row) {
      std::fill(scores_[row] + row % kChunk + 1, scores_[row] + kChunk, 0.f);
    }
    product(d_, Transposed{scores_}, b, {kChunk, K_, stacked_}, Plus{d_});
  }

  struct AlongMean {
    float x, e;
  };

  const CcqBackward& args_;
  const Index K_;
  Covariance covariance_{args_};
  DenseMoments d_moments_{args_.K};
  std::vector<AlongMean> along_mean_;  // μ·x and μ·e for each token and step, from the first sweep
  std::optional<Buffer> between_;      // and its x and e between the steps
  Tokens tokens_;
  float strength_[kChunk];
  UnitRows q_{args_.K}, k_{args_.K};
  Buffer e_{kChunk, K_}, d_{kChunk, K_};
  const Index stacked_ = args_.steps * kChunk;
  Buffer x_{stacked_, K_}, w_{stacked_, K_};  // a chunk's rows for one step after another
  Buffer half_{K_, K_};  // Σ xᵢ wᵢᵀ over them, whose transpose is G's other term
  Buffer keys_t_{K_, kChunk}, scores_{stacked_, kChunk}, block_{1, K_};
};

}  // namespace

void run(const CcqBackward& args, int threads) { run_tasks<Worker>(args, args.tasks(), threads); }

}  // namespace lengthwise

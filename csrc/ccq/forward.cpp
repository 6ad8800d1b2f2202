// The curvature-conditioned query, forward. With unit q and k, and Σ as in ccq/covariance.h:
//
//   outᵢ = (I − λᵢ Σᵢ)ⁿ qᵢ        for n steps
#include "ccq/covariance.h"
#include "core/parallel.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const CcqForward& args) : args_(args) {}

  void run(Index task) {
    const Index n = task / args_.H, head = task % args_.H, K = args_.K;
    const Sequence& sequence = args_.sequences[n];
    covariance_.start(n, head);
    for (Index c = 0; c < sequence.chunks(); ++c) {
      const Tokens tokens = sequence.chunk(c), next = sequence.chunk(c + 1);
      float strength[kChunk];
      tokens.read_scalars(strength, args_.strength, head);
      q_.read(tokens, args_.q, head);
      k_.read(tokens, args_.k, head);
      PrefetchQueue::own().clear();
      for (const Tensor* tensor : {&args_.q, &args_.k, &args_.out}) next.prefetch(*tensor, head, K);
      covariance_.enter(k_.rows, tokens.count);
      for (Index s = 0; s < args_.steps; ++s) covariance_.descend(q_.rows, q_.rows, strength);
      covariance_.leave();
      tokens.write(args_.out, q_.rows, head, K);
    }
    covariance_.moments().write(args_.final, n, head);
  }

 private:
  const CcqForward& args_;
  Covariance covariance_{args_};
  UnitRows q_{args_.K}, k_{args_.K};
};

}  // namespace

void run(const CcqForward& args, int threads) { run_tasks<Worker>(args, args.tasks(), threads); }

}  // namespace lengthwise

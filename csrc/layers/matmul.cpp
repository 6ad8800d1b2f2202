// out = a b, or out += a b, for large fp32 matrices.
//
// A task owns a tile of the result. For each slice of the depth it copies its part of b, which then
// stays in cache while the rows of a pass by in blocks. An element's terms are added in the same
// order under any tiling, so results do not depend on the threads.
#include "core/parallel.h"
#include "core/product.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

constexpr Index kDepth = 256, kRowBlock = 96, kPanel = 64;
constexpr Index kTileRows = 4 * kRowBlock, kTileColumns = 4 * kPanel;

struct Range {
  Index first, size;

  // One of `parts` nearly equal parts, which start on whole lines.
  Range part(Index index, Index parts) const {
    const auto edge = [&](Index i) {
      return std::min(size, ceil_div(size, kLine) * i / parts * kLine);
    };
    return {first + edge(index), edge(index + 1) - edge(index)};
  }
};

// A part of an operand, as the rows in which it lies in memory.
struct Block {
  Block(const Matmul::Operand& x, Range rows, Range columns)
      : transposed(x.transposed),
        outer(transposed ? columns.size : rows.size),
        inner(transposed ? rows.size : columns.size),
        values(transposed ? x.values.from_row(columns.first).from_column(rows.first)
                          : x.values.from_row(rows.first).from_column(columns.first)) {}

  void prefetch() const {
    PrefetchQueue& queue = PrefetchQueue::own();
    for (Index i = 0; i < outer; ++i) {
      queue.add(reinterpret_cast<const char*>(values[i]), inner * sizeof(float));
    }
  }

  // What lies beyond the block in `to` is left as it was, and reaches no result.
  void copy_as_it_lies(Matrix to) const {
    const Index whole = inner / kLine * kLine;
    for (Index i = 0; i < outer; ++i) {
      copy(to[i], values[i], whole);
      for (Index j = whole; j < inner; ++j) to[i][j] = values[i][j];
    }
  }

  void copy_to(Matrix to) const {
    if (!transposed) return copy_as_it_lies(to);
    const Index rows = outer / kLanes * kLanes, columns = inner / kLanes * kLanes;
    transpose(to, values, rows, columns);
    for (Index i = 0; i < outer; ++i) {
      for (Index j = i < rows ? columns : 0; j < inner; ++j) to[j][i] = values[i][j];
    }
  }

  bool transposed;
  Index outer, inner;
  Matrix values;
};

struct Plan {
  const Matmul& args;
  Index down, across;  // tiles
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : plan_(plan), args_(plan.args) {}

  void run(Index task) {
    const Range rows = Range{0, args_.rows}.part(task / plan_.across, plan_.down);
    const Range columns = Range{0, args_.columns}.part(task % plan_.across, plan_.across);
    const Range depth{0, args_.depth};
    const Index slices = ceil_div(depth.size, depth_), blocks = ceil_div(rows.size, kRowBlock);
    for (Index s = 0; s < slices; ++s) {
      const Range slice = depth.part(s, slices);
      for (Index p = 0; p * kPanel < columns.size; ++p) {
        Block(args_.b, slice, panel(columns, p)).copy_to(b_.from_row(p * depth_));
      }
      for (Index r = 0; r < blocks; ++r) {
        Block(args_.a, rows.part(r, blocks), slice).copy_as_it_lies(a_);
        PrefetchQueue::own().clear();
        if (r + 1 < blocks) {
          Block(args_.a, rows.part(r + 1, blocks), slice).prefetch();
        } else if (s + 1 < slices) {
          Block(args_.b, depth.part(s + 1, slices), columns).prefetch();
          Block(args_.a, rows.part(0, blocks), depth.part(s + 1, slices)).prefetch();
        }
        for (Index p = 0; p * kPanel < columns.size; ++p) {
          const auto with = [&](auto a) {
            multiply(a, b_.from_row(p * depth_), rows.part(r, blocks), panel(columns, p),
                     slice.size, s > 0 || args_.add);
          };
          args_.a.transposed ? with(Transposed{a_}) : with(Matrix(a_));
        }
      }
    }
  }

 private:
  static Range panel(Range columns, Index p) {
    return {columns.first + p * kPanel, std::min(kPanel, columns.size - p * kPanel)};
  }

  template <class Left>
  void multiply(Left a, Matrix b, Range rows, Range columns, Index depth, bool add) {
    const Matrix out = args_.out.from_row(rows.first).from_column(columns.first);
    const Sizes n{padded(rows.size), padded(columns.size), depth};
    if (n.rows == rows.size && n.columns == columns.size) {
      return add ? product(out, a, b, n, Plus{out}) : product(out, a, b, n);
    }
    product(edge_, a, b, n);
    for (Index i = 0; i < rows.size; ++i) {
      for (Index j = 0; j < columns.size; ++j) out[i][j] = edge_[i][j] + (add ? out[i][j] : 0.f);
    }
  }

  const Plan& plan_;
  const Matmul& args_;
  const Index depth_ = std::min(args_.a.transposed ? kDepth / 2 : kDepth, padded(args_.depth));
  const Index panels_ = ceil_div(std::min(kTileColumns, args_.columns), kPanel);
  Buffer a_ = args_.a.transposed ? Buffer(depth_, kRowBlock) : Buffer(kRowBlock, depth_);
  Buffer b_{panels_ * depth_, kPanel}, edge_{kRowBlock, kPanel};
};

}  // namespace

void run(const Matmul& args, int threads) {
  Plan plan{args, ceil_div(args.rows, kTileRows), ceil_div(args.columns, kTileColumns)};
  // Few tiles must share out evenly. Cut the longer side, while that leaves tiles worth a copy.
  for (Index tiles; tiles = plan.down * plan.across, tiles < 8 * threads && tiles % threads;) {
    const Index height = args.rows / plan.down, width = args.columns / plan.across;
    if (std::max(height, width) < kPanel) break;
    ++(height >= width ? plan.down : plan.across);
  }
  run_tasks<Worker>(plan, plan.down * plan.across, threads);
}

}  // namespace lengthwise

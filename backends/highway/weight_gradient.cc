#include "backends/highway/weight_gradient.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/highway/tasks.h"
#include "moe/kernels/product.h"
#include "moe/kernels/rearrange.h"
#include "moe/simd/rows.h"
#include "moe/simd/transpose.h"

namespace moe {
namespace {

// A little over a block, since splitting a group costs a second pass over its
// gradient, and groups of about a block are common.
constexpr int64_t kMostSteps = kBlockSteps + 32;
// A part's inputs, as this many panels, stay in L2.
constexpr int64_t kInputPanels = 8;
constexpr int64_t kInputCols = kInputPanels * kPanel;
// An odd number of cache lines each, so that neighbours use other cache sets.
constexpr int64_t kPanelStride = kMostSteps * kPanel + 16;
constexpr int64_t kTurnedStride = kMostSteps + 16;

struct alignas(64) GradientWorkspace {
  uint32_t inputs[kInputPanels * kPanelStride];
  uint32_t grad_panel[kMostSteps * kPanel];
  uint32_t turned[kPanel * kTurnedStride];  // A row for each output.
  float edge[kPanel * kPanel];  // Sums of a panel that the matrix cuts short.
};

// Some rows and columns of one group's gradient.
struct Part {
  int64_t group;
  int64_t first_col;
  PanelRange panels;
};

// The gradient is not in cache, and a tile lasts about as long as a miss.
class GradientPrefetcher final : public TileObserver {
 public:
  explicit GradientPrefetcher(const BlockProduct& block) : block_(block) {}

  void Expect(int64_t first, int64_t count) override {
    for (int64_t r = first; r < first + count; ++r)
      PrefetchBytes(block_.sums[r] + block_.column, kPanel * sizeof(float));
  }
  void Finish(int64_t /*first*/, int64_t /*count*/) override {}

 private:
  const BlockProduct& block_;
};

struct WeightGradient {
  void Run(const Part& part, GradientWorkspace& workspace) const {
    const int64_t first = plan.offsets[part.group];
    const int64_t rows = plan.offsets[part.group + 1] - first;
    if (rows == 0 && sink.overwrite) WriteZeros(part);
    const int64_t chunks = CeilDiv(rows, kMostSteps * 4 / SizeOf(tiles.type()));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t begin = first + rows * chunk / chunks;
      const int64_t count = first + rows * (chunk + 1) / chunks - begin;
      const int64_t steps =
          RowsToPanels({in.tensor, in.index, begin, count}, part.first_col,
                       CeilDiv(Cols(part), kPanel), tiles.type(),
                       workspace.inputs, kPanelStride);
      for (int64_t panel = part.panels.first; panel < part.panels.end;
           ++panel) {
        AddPanel(part, panel, {grad_out.tensor, grad_out.index, begin, count},
                 steps,
                 /*accumulate=*/chunk > 0 || !sink.overwrite, workspace);
      }
    }
  }

  void AddPanel(const Part& part, int64_t panel, const RowList& grads,
                int64_t steps, bool accumulate,
                GradientWorkspace& workspace) const {
    RowsToPanels(grads, panel * kPanel, 1, tiles.type(), workspace.grad_panel,
                 0);
    TransposeWords(workspace.grad_panel, kPanel, steps, kPanel,
                   workspace.turned, kTurnedStride);

    const uint32_t* inputs[kPanel + kSpareRows];
    float* targets[kPanel];
    float* edges[kPanel];
    int64_t outputs = 0;
    matrix.order().ForEachRun(
        panel, [&](int64_t column, int64_t first_row, int64_t count) {
          for (int64_t i = 0; i < count; ++i, ++outputs) {
            inputs[outputs] = workspace.turned + (column + i) * kTurnedStride;
            targets[outputs] = Row(part, first_row + i);
            edges[outputs] = workspace.edge + outputs * kPanel;
          }
        });
    std::fill_n(inputs + outputs, kSpareRows, workspace.turned);

    Prefetcher next_inputs;
    BlockProduct block{.rows = outputs,
                       .inputs = inputs,
                       .weight_stride = kPanel,
                       .steps = steps,
                       .prefetcher = &next_inputs};
    GradientPrefetcher observer(block);
    const int64_t cols = Cols(part);
    for (int64_t col = 0; col < cols; col += kPanel) {
      for (int64_t r = grads.count * col / cols;
           r < grads.count * std::min(col + kPanel, cols) / cols; ++r) {
        PrefetchBytes(grads.At(r, (panel + 1) * kPanel),
                      kPanel * SizeOf(grads.tensor.type));
      }
      const bool whole = col + kPanel <= cols;
      block.weights = workspace.inputs + col / kPanel * kPanelStride;
      block.sums = whole ? targets : edges;
      block.column = whole ? col : 0;
      block.accumulate = whole && accumulate;
      block.observer = whole ? &observer : nullptr;
      tiles.Multiply(block);
      for (int64_t r = 0; !whole && r < outputs; ++r) {
        const std::span<float> target(targets[r] + col, cols - col);
        if (!accumulate) std::ranges::fill(target, 0.0F);
        AddScaled(1, DType::kF32, edges[r], target);
      }
    }
  }

  void WriteZeros(const Part& part) const {
    for (int64_t panel = part.panels.first; panel < part.panels.end; ++panel) {
      matrix.order().ForEachRun(
          panel, [&](int64_t /*column*/, int64_t first_row, int64_t count) {
            for (int64_t i = 0; i < count; ++i)
              std::fill_n(Row(part, first_row + i), Cols(part), 0.0F);
          });
    }
  }

  int64_t Cols(const Part& part) const {
    return std::min(kInputCols, matrix.spec().cols() - part.first_col);
  }

  float* Row(const Part& part, int64_t row) const {
    const ParameterSpec& spec = matrix.spec();
    return sink.values + (part.group * spec.rows() + row) * spec.cols() +
           part.first_col;
  }

  const Tiles& tiles;
  const Plan& plan;
  const CpuMatrix& matrix;
  GradientFactor grad_out;
  GradientFactor in;
  Gradients::Sink sink;
};

}  // namespace

void AddWeightGradient(Context& context, const Plan& plan,
                       const CpuMatrix& matrix, GradientFactor grad_out,
                       GradientFactor in, Gradients::Sink sink) {
  const Arena::Scope scope(context.scratch());
  const int64_t panels = matrix.order().panels();
  const int64_t col_ranges = CeilDiv(matrix.spec().cols(), kInputCols);
  // A job is one range of columns of one group's gradient.
  const std::span<const int64_t> starts = SplitIntoShrinkingTasks(
      context, plan.groups() * col_ranges, panels,
      kPanel * std::min(kInputCols, matrix.spec().cols()) * SizeOf(DType::kF32),
      [&](int64_t job) {
        const int64_t group = job / col_ranges;
        return plan.offsets[group + 1] - plan.offsets[group];
      });
  const std::span<GradientWorkspace> workspaces =
      context.scratch().Allocate<GradientWorkspace>(context.workers());
  const WeightGradient gradient{
      matrix.float_tiles(), plan, matrix, grad_out, in, sink};
  context.executor().Run(std::ssize(starts) - 1, [&](int64_t task, int worker) {
    ForEachPanelRange(
        starts[task], starts[task + 1], panels,
        [&](int64_t job, PanelRange range) {
          gradient.Run({job / col_ranges, job % col_ranges * kInputCols, range},
                       workspaces[worker]);
        });
  });
}

}  // namespace moe

#include "backends/highway/grouped_product.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/highway/tasks.h"
#include "moe/base/clear.h"
#include "moe/simd/quantize.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

// Rows of one group, no more than a product takes at once.
struct Slice {
  int64_t group;
  int64_t first;
  int64_t count;
};

template <typename Body>
void ForEachSlice(int64_t group, int64_t first, int64_t count,
                  int64_t most_rows, const Body& body) {
  const int64_t slices = CeilDiv(count, most_rows);
  for (int64_t i = 0; i < slices; ++i) {
    const int64_t begin = count * i / slices;
    body(Slice{group, first + begin, count * (i + 1) / slices - begin});
  }
}

template <typename Body>
void ForEachSlice(const Plan& plan, int64_t most_rows, const Body& body) {
  for (int64_t group = 0; group < plan.groups(); ++group) {
    ForEachSlice(group, plan.offsets[group],
                 plan.offsets[group + 1] - plan.offsets[group], most_rows,
                 body);
  }
}

class BiasAdder final : public TileSink {
 public:
  BiasAdder(const PanelOrder& order, const float* bias, const TileSink& next)
      : order_(order), bias_(bias), next_(next) {}

  void Expect(const TileSums& sums) const override { next_.Expect(sums); }

  void Take(const TileSums& sums) const override {
    order_.ForEachRun(
        sums.panel, [&](int64_t column, int64_t first, int64_t count) {
          for (int64_t r = 0; r < sums.count; ++r) {
            AddScaled(1, DType::kF32, bias_ + first,
                      std::span(sums.values + r * kPanel + column, count));
          }
        });
    next_.Take(sums);
  }

 private:
  const PanelOrder& order_;
  const float* bias_;
  const TileSink& next_;
};

class TokenAdder final : public TileSink {
 public:
  TokenAdder(const int32_t* tokens, const float* weights, Tensor y)
      : tokens_(tokens), weights_(weights), y_(y) {}

  void Expect(const TileSums& sums) const override {
    for (int64_t r = sums.first; r < sums.first + sums.count; ++r) {
      PrefetchBytes(y_.At(tokens_[r], sums.panel * kPanel),
                    kPanel * sizeof(float));
    }
  }

  void Take(const TileSums& sums) const override {
    AddTileToTokens(tokens_, weights_, y_, sums);
  }

 private:
  const int32_t* tokens_;
  const float* weights_;
  Tensor y_;
};

class SumKeeper final : public TileSink {
 public:
  explicit SumKeeper(Tensor kept) : kept_(kept) {}

  void Expect(const TileSums& sums) const override {
    for (int64_t r = sums.first; r < sums.first + sums.count; ++r)
      PrefetchBytes(kept_.At(r, sums.panel * kPanel), kPanel * sizeof(float));
  }

  void Take(const TileSums& sums) const override {
    for (int64_t r = 0; r < sums.count; ++r) {
      std::copy_n(sums.values + r * kPanel, kPanel,
                  kept_.Row(sums.first + r) + sums.panel * kPanel);
    }
  }

 private:
  Tensor kept_;
};

// Runs one thread's jobs, each a step late, so that it knows what to prefetch.
class JobQueue {
 public:
  JobQueue(const GroupedProduct& all, Workspace& workspace,
           const TileSink& sink)
      : all_(all), workspace_(workspace), sink_(sink) {}

  void Add(const Slice& slice, PanelRange panels) {
    const std::byte* matrix = all_.storage.Group(slice.group);
    waiting_.next_matrix = matrix;
    waiting_.next_panel = panels.first;
    Flush();
    const int32_t* index =
        all_.by == By::kToken ? all_.plan.tokens.data() : nullptr;
    waiting_ = {matrix,
                {all_.input, index, slice.first, slice.count},
                panels.first,
                panels.end};
    group_ = slice.group;
  }

  void Flush() {
    if (waiting_.matrix == nullptr) return;
    if (all_.bias == nullptr) {
      all_.product.Run(waiting_, workspace_, sink_);
    } else {
      const float* bias = all_.bias + group_ * all_.order.rows();
      all_.product.Run(waiting_, workspace_,
                       BiasAdder(all_.order, bias, sink_));
    }
    waiting_.matrix = nullptr;
  }

 private:
  const GroupedProduct& all_;
  Workspace& workspace_;
  const TileSink& sink_;
  ProductJob waiting_{};
  int64_t group_ = 0;
};

int64_t TotalCost(const GroupedProduct& all) {
  const int64_t panel_bytes = all.product.panel_bytes();
  int64_t cost = 0;
  ForEachSlice(all.plan, kMostRows, [&](const Slice& slice) {
    cost += PanelCost(panel_bytes, slice.count);
  });
  return cost * all.panels;
}

// Short slices read the weights more often, so they are only as short as it
// takes to share the work evenly, as with a router's few panels.
int64_t MostRowsInSlice(const GroupedProduct& all, int64_t workers) {
  for (int64_t rows = kMostRows;; rows = RoundUp(rows * 2 / 3, kTileRows)) {
    int64_t pieces = 0;
    ForEachSlice(all.plan, rows, [&](const Slice&) { pieces += all.panels; });
    if (rows <= 2 * kTileRows || 10 * pieces >= 9 * RoundUp(pieces, workers))
      return rows;
  }
}

void RunTiles(const GroupedProduct& all, Context& context,
              const TileSink& sink) {
  const Plan& plan = all.plan;
  Arena& scratch = context.scratch();
  const Arena::Scope scope(scratch);
  const int64_t most_rows = MostRowsInSlice(all, context.workers());
  const std::span<Slice> slices = scratch.Allocate<Slice>(
      std::min(plan.groups(), plan.rows()) + plan.rows() / most_rows);
  const std::span<Workspace> workspaces =
      scratch.Allocate<Workspace>(context.workers());
  int64_t count = 0;
  ForEachSlice(plan, most_rows,
               [&](const Slice& slice) { slices[count++] = slice; });
  const std::span<const int64_t> starts = SplitIntoShrinkingTasks(
      context, count, all.panels, all.product.panel_bytes(),
      [&](int64_t slice) { return slices[slice].count; });
  context.executor().Run(std::ssize(starts) - 1, [&](int64_t task, int worker) {
    JobQueue queue(all, workspaces[worker], sink);
    ForEachPanelRange(starts[task], starts[task + 1], all.panels,
                      [&](int64_t slice, PanelRange part) {
                        queue.Add(slices[slice], part);
                      });
    queue.Flush();
  });
}

// Calls body(group, first row, count) for the rows of the tokens [begin, end).
template <typename Body>
void ForEachGroupOfTokens(const Plan& plan, int64_t begin, int64_t end,
                          const Body& body) {
  for (int64_t group = 0; group < plan.groups(); ++group) {
    const auto rows_end = plan.tokens.begin() + plan.offsets[group + 1];
    const auto first = std::lower_bound(
        plan.tokens.begin() + plan.offsets[group], rows_end, begin);
    body(group, first - plan.tokens.begin(),
         std::lower_bound(first, rows_end, end) - first);
  }
}

// Room for every row's sums.
Tensor ScratchSums(const GroupedProduct& all, Context& context) {
  return context.scratch().AllocateTensor(DType::kF32, all.plan.rows(),
                                          all.panels * kPanel);
}

// For few rows and many threads: keeps every row's sums, then adds them up. A
// task takes whole rows, which stream best, unless the tokens are too few.
void KeepThenSum(const GroupedProduct& all, Context& context,
                 const float* weights, Tensor y) {
  const Plan& plan = all.plan;
  const Tensor kept = ScratchSums(all, context);
  RunTiles(all, context, SumKeeper(kept));
  const int64_t wanted = int64_t{2} * context.workers();
  const int64_t ranges = std::min(y.rows, wanted);
  const int64_t width = CeilDiv(all.panels, CeilDiv(wanted, ranges)) * kPanel;
  const int64_t strips = CeilDiv(y.cols, width);
  context.ForRanges(
      ranges * strips, CeilDiv(plan.rows() * width, ranges),
      [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t piece = begin; piece < end; ++piece) {
          const int64_t col = piece % strips * width;
          const int64_t cols = std::min(width, y.cols - col);
          const int64_t range = piece / strips;
          ForEachGroupOfTokens(
              plan, y.rows * range / ranges, y.rows * (range + 1) / ranges,
              [&](int64_t /*group*/, int64_t first, int64_t count) {
                for (int64_t r = first; r < first + count; ++r) {
                  AddScaled(weights == nullptr ? 1 : weights[r], DType::kF32,
                            kept.At(r, col),
                            std::span(y.Row(plan.tokens[r]) + col, cols));
                }
              });
        }
      });
}

// A task is some columns of some tokens, and adds the experts in order, so the
// experts' outputs never go to memory and no atomics are needed.
void RunSum(const GroupedProduct& all, Context& context, const float* weights,
            Tensor y) {
  const Plan& plan = all.plan;
  const int64_t panels = all.panels;
  const Arena::Scope scope(context.scratch());
  const TokenAdder adder(plan.tokens.data(), weights, y);
  const int64_t workers = std::clamp<int64_t>(TotalCost(all) / kLeastTaskCost,
                                              1, context.workers());

  // Splits the tokens too, until the pieces keep nine tenths of the threads
  // busy. Among many threads some are slow, so each needs several pieces.
  constexpr int64_t kManyWorkers = 8;
  constexpr int64_t kTasksForEach = 4;
  int64_t token_ranges =
      workers < kManyWorkers ? 1 : CeilDiv(kTasksForEach * workers, panels);
  while (10 * panels * token_ranges <
         9 * RoundUp(panels * token_ranges, workers))
    ++token_ranges;
  // Each range of tokens reads all the weights, which needs enough rows to pay.
  if (token_ranges > 1 &&
      plan.rows() < 2 * kFetchCostInRows * token_ranges * plan.groups()) {
    return KeepThenSum(all, context, weights, y);
  }

  const int64_t pieces = panels * token_ranges;
  // Spare tasks even out unequal cores, but each reads all the inputs again and
  // shortens the runs of weights.
  const int64_t tasks =
      workers == 1 ? 1
      : workers >= kManyWorkers
          ? std::min(pieces, 2 * kTasksForEach * workers)
          : workers * std::clamp<int64_t>(
                          pieces / (all.product.panels_in_run() * workers), 1,
                          kTasksForEach);
  const std::span<Workspace> workspaces =
      context.scratch().Allocate<Workspace>(context.workers());
  context.executor().Run(tasks, [&](int64_t task, int worker) {
    JobQueue queue(all, workspaces[worker], adder);
    ForEachPanelRange(pieces * task / tasks, pieces * (task + 1) / tasks,
                      panels, [&](int64_t range, PanelRange part) {
                        ForEachGroupOfTokens(
                            plan, y.rows * range / token_ranges,
                            y.rows * (range + 1) / token_ranges,
                            [&](int64_t group, int64_t first, int64_t count) {
                              ForEachSlice(group, first, count, kMostRows,
                                           [&](const Slice& slice) {
                                             queue.Add(slice, part);
                                           });
                            });
                      });
    queue.Flush();
  });
}

// Undoes the weights' rotation in each row from `first`, and then calls
// body(row).
template <typename Body>
void RotateRowsBack(const Context& context, Tensor sums, int64_t first,
                    const Body& body) {
  context.ForRanges(
      sums.rows - first, sums.cols,
      [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t row = first + begin; row < first + end; ++row) {
          for (int64_t col = 0; col < sums.cols; col += kLongestRotation) {
            RotateBack(std::span(sums.Row(row) + col,
                                 std::min(kLongestRotation, sums.cols - col)));
          }
          body(row);
        }
      });
}

template <typename Body>
void ForEachWave(const GroupedProduct& all, Context& context,
                 const Body& body) {
  if (all.waves == nullptr) return body(all);
  all.waves(context, all, body);
}

}  // namespace

void GroupedProduct::ForEachTile(Context& context, const TileSink& sink) const {
  const auto run_into = [&](const TileSink& target) {
    ForEachWave(*this, context, [&](const GroupedProduct& part) {
      RunTiles(part, context, target);
    });
  };
  if (!product.rotates_outputs()) return run_into(sink);
  const Arena::Scope scope(context.scratch());
  const Tensor sums = ScratchSums(*this, context);
  run_into(SumKeeper(sums));
  RotateRowsBack(context, sums, plan.offsets.front(), [&](int64_t row) {
    for (int64_t panel = 0; panel < panels; ++panel)
      sink.Take({sums.Row(row) + panel * kPanel, row, 1, panel});
  });
}

void GroupedProduct::SumInto(Context& context, const float* weights,
                             Tensor y) const {
  const auto sum_into = [&](Tensor target) {
    ForEachWave(*this, context, [&](const GroupedProduct& part) {
      RunSum(part, context, weights, target);
    });
  };
  if (!product.rotates_outputs()) return sum_into(y);
  const Arena::Scope scope(context.scratch());
  const Tensor sums =
      context.scratch().AllocateTensor(DType::kF32, y.rows, panels * kPanel);
  Clear(context, sums);
  sum_into(sums);
  RotateRowsBack(context, sums, 0, [&](int64_t row) {
    AddScaled(1, DType::kF32, sums.Row(row), std::span(y.Row(row), y.cols));
  });
}

}  // namespace moe

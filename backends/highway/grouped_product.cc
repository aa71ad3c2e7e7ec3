#include "backends/highway/grouped_product.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "moe/simd/rows.h"

namespace moe {
namespace {

// Costs are in bytes of weights times rows. Fetching weights from memory takes
// about as long as multiplying this many rows by them.
constexpr int64_t kFetchCostInRows = 16;
// About a microsecond: less is not worth handing to another thread.
constexpr int64_t kLeastTaskCost = 512 << 10;

// Rows of one group, no more than a product takes at once.
struct Slice {
  int64_t group;
  int64_t first;
  int64_t count;
};

template <typename Body>
void ForEachSlice(int64_t group, int64_t first, int64_t count,
                  const Body& body) {
  const int64_t slices = CeilDiv(count, kMostRows);
  for (int64_t i = 0; i < slices; ++i) {
    const int64_t begin = count * i / slices;
    body(Slice{group, first + begin, count * (i + 1) / slices - begin});
  }
}

template <typename Body>
void ForEachSlice(const Plan& plan, const Body& body) {
  for (int64_t group = 0; group < plan.groups(); ++group) {
    ForEachSlice(group, plan.offsets[group],
                 plan.offsets[group + 1] - plan.offsets[group], body);
  }
}

int64_t PanelCost(int64_t panel_bytes, const Slice& slice) {
  return panel_bytes * std::max(slice.count, kFetchCostInRows);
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

// Keeps the sums as [panels, rows, 64].
class SumKeeper final : public TileSink {
 public:
  SumKeeper(float* kept, int64_t first_row, int64_t rows)
      : kept_(kept), first_row_(first_row), rows_(rows) {}

  float* At(int64_t panel, int64_t row) const {
    return kept_ + (panel * rows_ + row - first_row_) * kPanel;
  }

  void Expect(const TileSums& /*sums*/) const override {}

  void Take(const TileSums& sums) const override {
    std::copy_n(sums.values, sums.count * kPanel, At(sums.panel, sums.first));
  }

 private:
  float* kept_;
  int64_t first_row_;
  int64_t rows_;
};

struct PanelRange {
  int64_t first;
  int64_t end;
};

void RunSlice(const GroupedProduct& all, const Slice& slice, PanelRange panels,
              const uint32_t* next_matrix, Workspace& workspace,
              const TileSink& sink) {
  const int32_t* index = all.rows == GroupedProduct::Rows::kByToken
                             ? all.plan.tokens.data()
                             : nullptr;
  const ProductJob job{all.matrix.Group(slice.group),
                       {all.input, index, slice.first, slice.count},
                       panels.first,
                       panels.end,
                       next_matrix};
  if (all.bias == nullptr) {
    all.product.Run(job, workspace, sink);
  } else {
    const float* bias = all.bias + slice.group * all.matrix.spec().rows();
    all.product.Run(job, workspace, BiasAdder(all.matrix.order(), bias, sink));
  }
}

// One thread's part of a sum: some panels of the tokens in [begin, end), for
// every expert in turn.
void SumColumns(const GroupedProduct& all, PanelRange panels, int64_t begin,
                int64_t end, Workspace& workspace, const TileSink& sink) {
  const Plan& plan = all.plan;
  Slice waiting{};  // Run late, so that it knows what to prefetch.
  for (int64_t group = 0; group < plan.groups(); ++group) {
    const auto rows_end = plan.tokens.begin() + plan.offsets[group + 1];
    const auto first = std::lower_bound(
        plan.tokens.begin() + plan.offsets[group], rows_end, begin);
    const int64_t count = std::lower_bound(first, rows_end, end) - first;
    ForEachSlice(group, first - plan.tokens.begin(), count,
                 [&](const Slice& slice) {
                   if (waiting.count > 0)
                     RunSlice(all, waiting, panels,
                              all.matrix.Group(slice.group), workspace, sink);
                   waiting = slice;
                 });
  }
  if (waiting.count > 0)
    RunSlice(all, waiting, panels, nullptr, workspace, sink);
}

// For few rows and many threads: keeps every row's sums, then adds them up.
void KeepThenSum(const GroupedProduct& all, Context& context,
                 const TileSink& adder) {
  const int64_t first = all.plan.offsets.front();
  const int64_t rows = all.plan.rows() - first;
  const SumKeeper keeper(
      context.scratch().Allocate<float>(all.panels * rows * kPanel).data(),
      first, rows);
  all.ForEachTile(context, keeper);
  context.ForRanges(
      all.panels, rows * kPanel,
      [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t panel = begin; panel < end; ++panel)
          adder.Take({keeper.At(panel, first), first, rows, panel});
      });
}

}  // namespace

ConstTensor PrepareInput(Context& context, const InputLayout& layout,
                         ConstTensor source) {
  if (layout.Accepts(source.type)) return source;
  const DType type = layout.integer() ? DType::kF32 : layout.type();
  Tensor prepared = context.scratch().AllocateTensor(
      type, source.rows, layout.row_words() * 4 / SizeOf(type));
  context.ForRanges(source.rows, source.cols,
                    [&](int64_t begin, int64_t end, int /*worker*/) {
                      for (int64_t row = begin; row < end; ++row) {
                        layout.PrepareRow(
                            source.type, source.At(row),
                            static_cast<uint32_t*>(prepared.At(row)));
                      }
                    });
  if (!layout.integer()) prepared.cols = source.cols;
  return prepared;
}

// Each task takes a share of what is left, so the last ones are small and the
// threads finish together.
void GroupedProduct::ForEachTile(Context& context, const TileSink& sink) const {
  struct Task {
    Slice slice;
    PanelRange panels;
  };
  const Arena::Scope scope(context.scratch());
  const int64_t most_slices =
      std::min(plan.groups(), plan.rows()) + plan.rows() / kMostRows;
  const std::span<Task> tasks =
      context.scratch().Allocate<Task>(most_slices * panels);
  const std::span<Workspace> workspaces =
      context.scratch().Allocate<Workspace>(context.workers());
  const int64_t panel_bytes = product.panel_bytes();
  int64_t left = 0;
  ForEachSlice(plan, [&](const Slice& slice) {
    left += PanelCost(panel_bytes, slice) * panels;
  });
  const bool parallel = left >= 2 * kLeastTaskCost;
  int64_t count = 0;
  ForEachSlice(plan, [&](const Slice& slice) {
    const int64_t cost = PanelCost(panel_bytes, slice);
    for (int64_t first = 0; first < panels; first = tasks[count++].panels.end) {
      const int64_t share =
          std::max(left / (int64_t{2} * context.workers()), kLeastTaskCost);
      const int64_t taken =
          std::clamp<int64_t>(share / cost, 1, panels - first);
      tasks[count] = {slice, {first, first + taken}};
      left -= taken * cost;
    }
  });
  const auto run = [&](int64_t task, int worker) {
    RunSlice(*this, tasks[task].slice, tasks[task].panels, nullptr,
             workspaces[worker], sink);
  };
  if (parallel) return context.executor().Run(count, run);
  for (int64_t task = 0; task < count; ++task) run(task, 0);
}

// A thread owns some columns of some tokens and adds the experts in order, so
// the experts' outputs never go to memory and no atomics are needed.
void GroupedProduct::SumInto(Context& context, const float* weights,
                             Tensor y) const {
  const Arena::Scope scope(context.scratch());
  const TokenAdder adder(plan.tokens.data(), weights, y);
  const int64_t panel_bytes = product.panel_bytes();
  int64_t cost = 0;
  ForEachSlice(plan, [&](const Slice& slice) {
    cost += PanelCost(panel_bytes, slice) * panels;
  });
  const int64_t workers = cost >= 2 * kLeastTaskCost ? context.workers() : 1;

  // Splits the tokens too, until the pieces keep nine tenths of the threads
  // busy.
  int64_t token_ranges = 1;
  while (10 * panels * token_ranges <
         9 * RoundUp(panels * token_ranges, workers))
    ++token_ranges;
  // Each range of tokens reads all the weights, which needs enough rows to pay.
  const int64_t rows = plan.rows() - plan.offsets.front();
  if (token_ranges > 1 &&
      rows < 2 * kFetchCostInRows * token_ranges * plan.groups()) {
    return KeepThenSum(*this, context, adder);
  }

  const int64_t pieces = panels * token_ranges;
  const int64_t tasks = std::min(pieces, 2 * workers);
  const std::span<Workspace> workspaces =
      context.scratch().Allocate<Workspace>(context.workers());
  const auto run = [&](int64_t task, int worker) {
    // The earlier tasks are the longer ones.
    const int64_t end = task * (pieces / tasks) +
                        std::min(task, pieces % tasks) +
                        CeilDiv(pieces - task, tasks);
    for (int64_t piece = end - CeilDiv(pieces - task, tasks); piece < end;) {
      const int64_t range = piece / panels;
      const PanelRange part{piece % panels,
                            std::min(panels, end - range * panels)};
      SumColumns(*this, part, y.rows * range / token_ranges,
                 y.rows * (range + 1) / token_ranges, workspaces[worker],
                 adder);
      piece += part.end - part.first;
    }
  };
  if (workers > 1) return context.executor().Run(tasks, run);
  for (int64_t task = 0; task < tasks; ++task) run(task, 0);
}

}  // namespace moe

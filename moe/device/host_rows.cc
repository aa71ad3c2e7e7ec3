#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include "moe/base/clear.h"
#include "moe/device/host_kernels.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

// Calls body(row, scratch) for each row. `scratch` is `cols` floats.
template <typename Body>
void ForEachRow(Context& context, const Plan& plan, int64_t cols,
                const Body& body) {
  const Arena::Scope scope(context.scratch());
  const PerWorker<float> scratch(context, cols);
  const int64_t first = plan.offsets.front();
  context.ForRanges(plan.rows() - first, cols,
                    [&](int64_t begin, int64_t end, int worker) {
                      for (int64_t i = begin; i < end; ++i) {
                        body(first + i, scratch[worker]);
                      }
                    });
}

// to[target(e, r)] += w * from[r or t], in the order of the rows. Several rows
// may add to one, so threads divide the columns.
template <typename Target>
void AddRows(Context& context, const Plan& plan, ConstTensor from, By by,
             Tensor to, const Target& target) {
  constexpr int64_t kStrip = 256;
  context.ForRanges(
      CeilDiv(to.cols, kStrip), plan.rows() * kStrip,
      [&](int64_t begin, int64_t end, int) {
        const int64_t first = begin * kStrip;
        const int64_t width = std::min(to.cols, end * kStrip) - first;
        for (int64_t e = 0; e < plan.groups(); ++e) {
          for (int64_t r = plan.offsets[e]; r < plan.offsets[e + 1]; ++r) {
            AddScaled(plan.Weight(r), from.type,
                      from.At(by == By::kRow ? r : plan.tokens[r], first),
                      std::span(to.Row(target(e, r)) + first, width));
          }
        }
      });
}

}  // namespace

void HostKernels::CopyRows(Context& context, ConstTensor from,
                           std::span<const int64_t> picks, Tensor to) const {
  context.ForRanges(to.rows, to.cols, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t pick = picks.empty() ? row : picks[row];
      if (pick < 0) {
        std::memset(to.At(row), 0, to.cols * SizeOf(to.type));
      } else {
        ConvertRow(from.type, from.At(pick), to.type, to.At(row), to.cols);
      }
    }
  });
}

void HostKernels::FillWithZeros(const Context& context, Tensor tensor) const {
  Clear(context, tensor);
}

void HostKernels::GatherRows(Context& context, const Plan& plan,
                             ConstTensor from, Tensor to) const {
  ForEachRow(context, plan, to.cols, [&](int64_t r, std::span<float> scaled) {
    const void* source = from.At(plan.tokens[r]);
    if (plan.weights.empty()) {
      return ConvertRow(from.type, source, to.type, to.At(r), to.cols);
    }
    std::ranges::fill(scaled, 0.0F);
    AddScaled(plan.weights[r], from.type, source, scaled);
    ConvertRow(DType::kF32, scaled.data(), to.type, to.At(r), to.cols);
  });
}

void HostKernels::SumRows(Context& context, const Plan& plan, ConstTensor from,
                          By by, Tensor y) const {
  AddRows(context, plan, from, by, y,
          [&](int64_t /*group*/, int64_t row) { return plan.tokens[row]; });
}

void HostKernels::DotRows(Context& context, const Plan& plan, ConstTensor a,
                          ConstTensor b, By by,
                          std::span<float> products) const {
  ForEachRow(context, plan, a.cols, [&](int64_t r, std::span<float> widened) {
    ConvertRow(b.type, b.At(by == By::kRow ? r : plan.tokens[r]), DType::kF32,
               widened.data(), a.cols);
    products[r] = Dot(a.type, a.At(plan.tokens[r]), widened);
  });
}

void HostKernels::SumGroups(Context& context, const Plan& plan,
                            ConstTensor from, Tensor sums) const {
  AddRows(context, plan, from, By::kRow, sums,
          [](int64_t group, int64_t /*row*/) { return group; });
}

}  // namespace moe

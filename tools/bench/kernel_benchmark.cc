// The kernels on one thread, with their data in cache. `moe bench` times whole
// layers against memory.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "benchmark/benchmark.h"
#include "moe/base/buffer.h"
#include "moe/kernels/panel_product.h"
#include "moe/simd/rows.h"
#include "moe/simd/scores.h"
#include "moe/simd/top_k.h"

namespace moe {
namespace {

constexpr int64_t kCols = 1024;

std::vector<float> RandomValues(int64_t count, uint64_t seed) {
  std::vector<float> values(count);
  FillRandom(RandomKey(seed), 0, 1, values);
  return values;
}

Format FormatOf(benchmark::State& state) {
  const Format format =
      Format::FromName(Format::Names().at(state.range(0))).value_or(Format());
  state.SetLabel(std::string(format.name()));
  return format;
}

Panels PanelsFor(const Format& format) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): all built-in ones do.
  return {*Kernel::For(format), format, kCols};
}

class Discard final : public TileSink {
 public:
  void Expect(const TileSums& /*sums*/) const override {}
  void Take(const TileSums& sums) const override {
    benchmark::DoNotOptimize(*sums.values);
  }
};

// One panel. Items are operations.
void MultiplyPanel(benchmark::State& state) {
  const Format format = FormatOf(state);
  const int64_t rows = state.range(1);
  const int64_t row_words = format.RowWords(kCols);
  std::vector<uint32_t> encoded(kPanel * row_words);
  for (int64_t r = 0; r < kPanel; ++r)
    format.Encode(RandomValues(kCols, r), &encoded[r * row_words]);
  const Buffer panel(kPanel * row_words * 4);
  const Panels panels = PanelsFor(format);
  panels.Pack(encoded.data(), panel.As<uint32_t>());

  const PanelProduct product(panels);
  const int64_t stride = RoundUp(product.input().row_words(), 32) + 16;
  const Buffer inputs(rows * stride * 4);
  for (int64_t r = 0; r < rows; ++r) {
    product.input().PrepareRow(DType::kF32,
                               RandomValues(kCols, kPanel + r).data(),
                               inputs.As<uint32_t>() + r * stride);
  }
  const ProductJob job{panel.As<std::byte>(),
                       {{inputs.As<float>(), rows, stride}, nullptr, 0, rows},
                       0,
                       1};
  const auto workspace = std::make_unique<Workspace>();
  while (state.KeepRunning()) product.Run(job, *workspace, Discard());
  state.SetItemsProcessed(state.iterations() * 2 * rows * kPanel * kCols);
}
BENCHMARK(MultiplyPanel)
    ->ArgsProduct({benchmark::CreateDenseRange(0, 7, 1), {1, 4, 8, 32, 126}});

void PrepareInputRow(benchmark::State& state) {
  const InputLayout layout = PanelProduct(PanelsFor(FormatOf(state))).input();
  const std::vector<float> values = RandomValues(kCols, 1);
  std::vector<uint32_t> words(layout.row_words());
  while (state.KeepRunning())
    layout.PrepareRow(DType::kF32, values.data(), words.data());
  state.SetItemsProcessed(state.iterations() * kCols);
}
BENCHMARK(PrepareInputRow)->DenseRange(0, 7);

void EncodeRow(benchmark::State& state) {
  const Format format = FormatOf(state);
  const std::vector<float> values = RandomValues(kCols, 1);
  std::vector<uint32_t> words(format.RowWords(kCols));
  while (state.KeepRunning()) format.Encode(values, words.data());
  state.SetItemsProcessed(state.iterations() * kCols);
}
BENCHMARK(EncodeRow)->DenseRange(0, 7);

// Calls `function` on fresh rows of 256 logits, so that branches cannot be
// learnt.
template <typename Function>
void OnLogits(benchmark::State& state, const Function& function) {
  constexpr int64_t kExperts = 256;
  constexpr int64_t kRows = 512;
  const std::vector<float> logits = RandomValues(kRows * kExperts, 1);
  std::vector<float> scores(kExperts);
  for (int64_t row = 0; state.KeepRunning(); row = (row + 1) % kRows) {
    function(std::span(logits).subspan(row * kExperts, kExperts), scores);
  }
}

BENCHMARK_CAPTURE(OnLogits, Softmax, Softmax);
BENCHMARK_CAPTURE(OnLogits, Sigmoid, Sigmoid);
BENCHMARK_CAPTURE(OnLogits, Top8,
                  [](std::span<const float> logits,
                     std::span<float> /*scores*/) {
                    int32_t best[8];
                    TopK(logits, best);
                  });
BENCHMARK_CAPTURE(OnLogits, MaskGroups,
                  [](std::span<const float> logits, std::span<float> scores) {
                    ConvertRow(DType::kF32, logits.data(), DType::kF32,
                               scores.data(), std::ssize(scores));
                    MaskGroups(scores, 8, 4, 2);
                  });

}  // namespace
}  // namespace moe

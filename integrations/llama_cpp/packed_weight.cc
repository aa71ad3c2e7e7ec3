#include "integrations/llama_cpp/packed_weight.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "integrations/llama_cpp/shared_threads.h"

namespace moe::ggml {

bool PackedWeight::Suits(const Node& node) {
  return node.viewed == nullptr && node.length[0] > 0 && node.length[3] == 1 &&
         GgmlRows::Of(node.type).has_value();
}

PackedWeight::PackedWeight(const Node& node)
    : stored_(GgmlRows::Of(node.type).value()),
      panels_(Kernel::For(format()).value(), format(), node.length[0]),
      product_(panels_),
      rows_(node.length[1]),
      groups_(node.length[2]),
      memory_(node.data) {}

Storage PackedWeight::RowsFrom(int64_t first) const {
  return Storage::Borrow(memory_ + first / kPanel * product_.panel_bytes(),
                         group_bytes());
}

template <typename Body>
void PackedWeight::ForEachPanel(const Body& body) const {
  // More threads would only wait for memory, and for each other's page faults.
  constexpr int kMostThreads = 16;
  constexpr int64_t kTaskBytes = 4 << 20;
  SharedThreads threads;
  threads.set_workers(std::min(threads.workers(), kMostThreads));
  const int64_t in_group = CeilDiv(rows_, kPanel);
  const int64_t panels = groups_ * in_group;
  const int64_t tasks = std::min(panels, CeilDiv(bytes(), kTaskBytes));
  const int64_t words = panels_.panel_words();
  std::vector<uint32_t> room(threads.workers() * words);
  threads.Run(tasks, [&](int64_t task, int worker) {
    for (int64_t i = panels * task / tasks; i < panels * (task + 1) / tasks;
         ++i) {
      const int64_t first = i % in_group * kPanel;
      body(reinterpret_cast<uint32_t*>(memory_) + i * words,
           (i / in_group * rows_ + first) * stored_.Bytes(panels_.cols()),
           std::min(kPanel, rows_ - first), &room[worker * words]);
    }
  });
}

void PackedWeight::Write(const std::byte* from) const {
  ForEachPanel(
      [&](uint32_t* panel, int64_t offset, int64_t count, uint32_t* rows) {
        stored_.Import(from + offset, count, panels_.cols(), rows);
        std::fill(rows + count * panels_.row_words(),
                  rows + panels_.panel_words(), 0);
        panels_.Pack(rows, panel);
      });
}

void PackedWeight::Read(std::byte* to) const {
  ForEachPanel(
      [&](uint32_t* panel, int64_t offset, int64_t count, uint32_t* rows) {
        panels_.Unpack(panel, 0, count, rows);
        stored_.Export(rows, count, panels_.cols(), to + offset);
      });
}

}  // namespace moe::ggml

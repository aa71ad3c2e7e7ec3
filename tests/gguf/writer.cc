#include "tests/gguf/writer.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace moe::files {
namespace {

template <typename T>
void Put(T value, std::string& to) {
  to.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void PutText(std::string_view text, std::string& to) {
  Put<uint64_t>(text.size(), to);
  to += text;
}

void PutValue(std::string_view value, std::string& to) {
  if (value.size() > 1 && value.starts_with('"')) {
    Put<uint32_t>(8, to);
    PutText(value.substr(1, value.size() - 2), to);
  } else if (value.starts_with('[')) {
    Put<uint32_t>(9, to);
    Put<uint32_t>(8, to);
    Put<uint64_t>(value.size(), to);
    for (size_t i = 0; i < value.size(); ++i) PutText(value.substr(i), to);
  } else if (uint32_t count = 0; absl::SimpleAtoi(value, &count)) {
    Put<uint32_t>(4, to);
    Put(count, to);
  } else {
    Put<uint32_t>(12, to);
    Put(std::atof(std::string(value).c_str()), to);
  }
}

void Align(std::string& bytes) { bytes.resize((bytes.size() + 31) / 32 * 32); }

}  // namespace

std::string Gguf::Bytes() const {
  std::string header = "GGUF";
  std::string data;
  Put<uint32_t>(3, header);
  Put<uint64_t>(tensors.size(), header);
  Put<uint64_t>(keys.size(), header);
  for (const auto& [name, value] : keys) {
    PutText(name, header);
    PutValue(value, header);
  }
  for (const auto& [name, tensor] : tensors) {
    PutText(name, header);
    Put<uint32_t>(tensor.shape.size(), header);
    for (const uint64_t length : std::views::reverse(tensor.shape))
      Put(length, header);
    Put<uint32_t>(tensor.type, header);
    Put<uint64_t>(data.size(), header);
    Align(data += tensor.bytes);
  }
  Align(header);
  return header + data;
}

std::string GgufFromOutline(std::string_view outline) {
  Gguf file;
  std::vector<std::vector<uint64_t>> damage;
  for (const std::string_view line : absl::StrSplit(outline, '\n')) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(line, absl::MaxSplits(':', 1));
    const auto& [name, rest] = parts;
    const std::vector<std::string> words =
        absl::StrSplit(rest, ' ', absl::SkipEmpty());
    if (words.empty()) continue;
    std::vector<uint64_t> numbers;
    for (const std::string& word : words)
      numbers.push_back(std::strtoull(word.c_str(), nullptr, 10));
    if (name == "@") {
      damage.push_back(numbers);
    } else if (name.starts_with('+')) {
      // They overlap in the bytes that end the file.
      file.tensors[name.substr(1)] = {static_cast<int64_t>(numbers.front()),
                                      {numbers.begin() + 1, numbers.end()}};
    } else {
      file.keys[name] = words.front();
    }
  }
  std::string bytes = file.Bytes();
  for (int i = 0; i < 1 << 15; ++i) bytes += static_cast<char>(i % 47);
  for (const std::vector<uint64_t>& numbers : damage) {
    if (numbers.front() >= bytes.size()) continue;
    if (numbers.size() == 1) {
      bytes.resize(numbers.front());
    } else {
      bytes[numbers.front()] = static_cast<char>(numbers[1]);
    }
  }
  return bytes;
}

std::vector<std::string> GgufOutlines() {
  return {R"(general.architecture: "deepseek2"
general.alignment: 32
tokenizer.ggml.tokens: [abc]
deepseek2.block_count: 2
deepseek2.embedding_length: 32
deepseek2.expert_count: 4
deepseek2.expert_used_count: 2
deepseek2.expert_group_count: 2
deepseek2.expert_group_used_count: 1
deepseek2.expert_gating_func: 2
deepseek2.expert_weights_scale: 2.5
deepseek2.nextn_predict_layers: 0
+blk.1.ffn_gate_inp.weight: 1 4 32
+blk.1.exp_probs_b.bias: 0 4
+blk.1.ffn_gate_exps.weight: 2 4 32 32
+blk.1.ffn_up_exps.weight: 20 4 32 32
+blk.1.ffn_down_exps.weight: 8 4 32 32
+blk.1.ffn_gate_shexp.weight: 30 3 32
+blk.1.ffn_up_shexp.weight: 30 3 32
+blk.1.ffn_down_shexp.weight: 1 32 3
@: 4 3
@: 400000
)",
          R"(general.architecture: "gpt-oss"
split.count: 0
gpt-oss.block_count: 1
gpt-oss.embedding_length: 256
gpt-oss.expert_count: 2
gpt-oss.expert_used_count: 1
+blk.0.ffn_gate_inp.weight: 14 2 256
+blk.0.ffn_gate_inp.bias: 0 2
+blk.0.ffn_gate_up_exps.weight: 12 2 64 256
+blk.0.ffn_gate_up_exps.bias: 0 2 64
+blk.0.ffn_down_exps.weight: 39 2 256 32
+blk.0.ffn_down_exps.bias: 0 2 256
@: 31 0
@: 60000 1
)"};
}

}  // namespace moe::files

#include "moe/io/layer_file.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "moe/base/buffer.h"
#include "moe/base/status.h"
#include "moe/config/json.h"
#include "moe/io/plain_rows.h"

namespace moe {
namespace {

constexpr std::string_view kLayers = "layers.";
constexpr std::string_view kConfig = "config";

std::string PrefixOf(int64_t index) {
  return absl::StrCat(kLayers, index, ".");
}

Shape ShapeInFile(const ParameterSpec& spec) {
  Shape shape = spec.shape;
  if (spec.format.quantized()) shape.back() = spec.row_words();
  return shape;
}

// Reads a batch of ranges in parallel, then appends them.
absl::Status WriteRows(
    const StoredParameter& parameter, Context& context,
    absl::FunctionRef<absl::Status(const char*, int64_t)> append) {
  constexpr int64_t kRangesPerWorker = 16;
  constexpr int64_t kRows = Parameter::kMostRowsAtOnce;
  const ParameterSpec& spec = parameter.spec;
  const int64_t row_bytes =
      ShapeInFile(spec).back() * SizeOf(ElementTypeFor(spec.format));
  const int64_t ranges = spec.ranges();
  const int64_t batch = std::min(ranges, kRangesPerWorker * context.workers());
  const auto rows_before = [&](int64_t index) {
    if (index == ranges) return spec.groups() * spec.rows();
    const RowRange range = spec.Range(index);
    return range.group * spec.rows() + range.first;
  };
  const StoredParameter::Reader read = parameter.open();
  const Buffer staging(batch * std::min(kRows, spec.rows()) * row_bytes);
  std::vector<Arena> scratch(context.workers());
  for (int64_t begin = 0; begin < ranges; begin += batch) {
    const int64_t end = std::min(ranges, begin + batch);
    MOE_RETURN_IF_ERROR(context.TryTasks(end - begin, [&](int64_t task,
                                                          int worker) {
      const int64_t row = rows_before(begin + task);
      const RowRange range = spec.Range(begin + task);
      const Arena::Scope scope(scratch[worker]);
      const auto words =
          scratch[worker].Allocate<uint32_t>(range.count * spec.row_words());
      MOE_RETURN_IF_ERROR(read(range, words.data(), scratch[worker]));
      char* to = staging.As<char>() + (row - rows_before(begin)) * row_bytes;
      for (int64_t i = 0; i < range.count; ++i) {
        std::memcpy(to + i * row_bytes, &words[i * spec.row_words()],
                    row_bytes);
      }
      return absl::OkStatus();
    }));
    MOE_RETURN_IF_ERROR(
        append(staging.As<char>(),
               (rows_before(end) - rows_before(begin)) * row_bytes));
  }
  return absl::OkStatus();
}

// The i-th expert of a per-expert parameter.
StoredParameter OneExpert(const StoredParameter& all, int64_t i) {
  StoredParameter one = {all.spec};
  one.spec.shape.front() = 1;
  one.open = [&all, i]() -> StoredParameter::Reader {
    return [&all, i, read = all.open()](RowRange range, uint32_t* words,
                                        Arena& scratch) {
      (all.spec.shape.size() == 2 ? range.first : range.group) += i;
      return read(range, words, scratch);
    };
  };
  return one;
}

// The earliest that can hold the layer, so that more releases open the file.
int64_t VersionFor(const StoredLayer& layer) {
  // Version 2 gave int4's words more to say.
  constexpr std::string_view kFirstFormats[] = {
      "f32", "bf16", "f16", "int8", "fp8", "int4_grouped", "mxfp4"};
  for (const StoredParameter& parameter : layer.parameters) {
    if (std::ranges::count(kFirstFormats, parameter.spec.format.name()) == 0 ||
        parameter.spec.adapter)
      return 2;
  }
  for (const Json::Value* options :
       {&layer.config.experts.options, &layer.config.shared_experts.options}) {
    for (const std::string& key : options->getMemberNames()) {
      if (key.ends_with(kOwnFormatSuffix)) return 2;
    }
  }
  return 1;
}

void AddConfig(SafetensorsWriter& writer, int64_t index,
               const StoredLayer& layer) {
  Json::Value config = layer.config.ToJson();
  config.removeMember("backend");
  writer.ReplaceOnlyItsOwnKind(kFormatVersionKey);
  const int64_t version = VersionFor(layer);
  if (version == kLayerFileVersion ||
      !writer.metadata().contains(kFormatVersionKey))
    writer.SetMetadata(kFormatVersionKey, absl::StrCat(version));
  writer.SetMetadata(absl::StrCat(PrefixOf(index), kConfig),
                     ToJsonText(config));
}

}  // namespace

void AddParameter(SafetensorsWriter& writer, Context& context,
                  const std::string& name, const StoredParameter& parameter) {
  const ParameterSpec& spec = parameter.spec;
  writer.Add(
      name, ElementTypeFor(spec.format), ShapeInFile(spec),
      [parameter, &context](OutputFile& file) {
        if (!parameter.spec.held.empty()) {
          return Invalid(
              parameter.spec.name,
              " is divided among ranks, so saving it takes a GatheringWriter");
        }
        return WriteRows(parameter, context,
                         [&](const char* rows, int64_t bytes) {
                           return file.Write(rows, bytes);
                         });
      });
}

absl::StatusOr<StoredParameter> LocateParameter(const SafetensorsReader& reader,
                                                const std::string& name,
                                                const ParameterSpec& spec) {
  MOE_ASSIGN_OR_RETURN(const StoredTensor tensor, reader.Get(name));
  MOE_RETURN_IF_ERROR(tensor.ExpectType(ElementTypeFor(spec.format)));
  MOE_RETURN_IF_ERROR(tensor.ExpectShape(ShapeInFile(spec)));
  const auto read = [tensor, spec](RowRange range, uint32_t* words, Arena&) {
    return ReadRows(tensor, tensor.shape.back(),
                    range.group * spec.rows() + range.first, range.count,
                    spec.row_words() * int64_t{sizeof *words}, words);
  };
  const auto read_ahead = [tensor, groups = spec.groups()](int64_t group) {
    const int64_t bytes = tensor.bytes / groups;
    tensor.file->ReadAhead(tensor.offset + group * bytes, bytes);
  };
  return StoredParameter{spec, [read] { return read; }, read_ahead};
}

absl::StatusOr<int64_t> FormatVersionOf(const SafetensorsReader& reader) {
  if (!LayerFile::Recognizes(reader)) {
    return Invalid(reader.path(), ": not a moekit file: its metadata has no ",
                   kFormatVersionKey);
  }
  const std::string& text = reader.metadata().at(kFormatVersionKey);
  int64_t version = 0;
  if (absl::SimpleAtoi(text, &version) && version >= 1 &&
      version <= kLayerFileVersion) {
    return version;
  }
  return Invalid(reader.path(), ": has format version ", text,
                 ", but this moekit reads versions up to ", kLayerFileVersion,
                 "; open it with a newer moekit");
}

void AddLayer(SafetensorsWriter& writer, Context& context, int64_t index,
              const StoredLayer& layer) {
  AddConfig(writer, index, layer);
  for (const StoredParameter& parameter : layer.parameters)
    AddParameter(writer, context, PrefixOf(index) + parameter.spec.name,
                 parameter);
}

void AddLayer(GatheringWriter& writer, Context& context, int64_t index,
              const StoredLayer& layer) {
  AddConfig(writer.whole(), index, layer);
  for (const StoredParameter& parameter : layer.parameters) {
    const ParameterSpec& spec = parameter.spec;
    if (spec.held.empty()) {
      AddParameter(writer.whole(), context, PrefixOf(index) + spec.name,
                   parameter);
      continue;
    }
    writer.AddDivided(*layer.partition, PrefixOf(index) + spec.name,
                      ElementTypeFor(spec.format), ShapeInFile(spec),
                      [parameter, &context](int64_t i, std::span<char> expert) {
                        char* next = expert.data();
                        return WriteRows(OneExpert(parameter, i), context,
                                         [&](const char* rows, int64_t bytes) {
                                           next =
                                               std::copy_n(rows, bytes, next);
                                           return absl::OkStatus();
                                         });
                      });
  }
}

absl::Status SaveLayer(const MoELayer& layer,
                       const std::filesystem::path& path) {
  Context context = layer.NewContext();
  return SaveLayer(context, layer, path);
}

absl::Status SaveLayer(Context& context, const MoELayer& layer,
                       const std::filesystem::path& path) {
  GatheringWriter writer;
  AddLayer(writer, context, 0, StoredLayer::Of(layer));
  return writer.Write(path);
}

bool LayerFile::Recognizes(const SafetensorsReader& reader) {
  return reader.metadata().contains(kFormatVersionKey);
}

absl::StatusOr<LayerFile> LayerFile::Open(const std::filesystem::path& path) {
  MOE_ASSIGN_OR_RETURN(SafetensorsReader reader, SafetensorsReader::Open(path));
  LayerFile file(std::move(reader));
  MOE_ASSIGN_OR_RETURN(file.version_, FormatVersionOf(file.reader_));
  for (const auto& [key, value] : file.reader_.metadata()) {
    std::string_view rest = key;
    int64_t index = 0;
    if (absl::ConsumePrefix(&rest, kLayers) &&
        absl::SimpleAtoi(rest.substr(0, rest.find('.')), &index) &&
        index >= 0 && key == absl::StrCat(PrefixOf(index), kConfig)) {
      file.layers_.push_back(index);
    }
  }
  if (file.layers_.empty()) return Invalid(path.string(), ": holds no layer");
  std::ranges::sort(file.layers_);
  return file;
}

std::string LayerFile::Description() const {
  return absl::StrCat("moekit file, format version ", version_);
}

absl::StatusOr<StoredLayer> LayerFile::Describe(int64_t index) const {
  const std::string prefix = PrefixOf(index);
  const std::string key = absl::StrCat(prefix, kConfig);
  const absl::StatusOr<LayerConfig> config =
      LayerConfig::FromText(reader_.metadata().at(key));
  const absl::StatusOr<LayerSummary> summary =
      config.ok() ? MoELayer::Describe(*config) : config.status();
  MOE_RETURN_IF_ERROR(
      Within(absl::StrCat(reader_.path(), ": ", key), summary.status()));
  StoredLayer layer{.config = *config};
  for (const ParameterSpec& spec : summary->parameters) {
    MOE_ASSIGN_OR_RETURN(layer.parameters.emplace_back(),
                         LocateParameter(reader_, prefix + spec.name, spec));
  }
  for (const auto& [name, tensor] : reader_.tensors()) {
    if (absl::StartsWith(name, prefix) &&
        layer.Find(name.substr(prefix.size())) == nullptr) {
      return tensor.Error("is not a parameter of that layer's config");
    }
  }
  return layer;
}

}  // namespace moe

#include "moe/io/element_type.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "moe/base/tensor.h"
#include "moe/formats/minifloat.h"
#include "moe/simd/rows.h"

namespace moe {
namespace {

static_assert(std::endian::native == std::endian::little,
              "safetensors files are little-endian");

struct Description {
  std::string_view name;
  int64_t bytes;
};

// In the order of ElementType.
constexpr std::array<Description, 17> kTypes = {{
    {"F64", 8},
    {"F32", 4},
    {"BF16", 2},
    {"F16", 2},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"F8_E8M0", 1},
    {"I64", 8},
    {"I32", 4},
    {"I16", 2},
    {"I8", 1},
    {"U64", 8},
    {"U32", 4},
    {"U16", 2},
    {"U8", 1},
    {"BOOL", 1},
    {"an unsupported type", 0},
}};

// E5M2 is the upper half of an IEEE half.
float FromE5M2(uint32_t code) {
  const auto half = static_cast<uint16_t>(code << 8);
  float value = 0;
  HalfToFloat(&half, &value, 1);
  return value;
}

template <float (*kDecode)(uint32_t)>
void LookUp(const void* from, std::span<float> to) {
  static const std::array<float, 256> table = [] {
    std::array<float, 256> values = {};
    for (size_t code = 0; code < values.size(); ++code) {
      values[code] = kDecode(code);
    }
    return values;
  }();
  const auto* codes = static_cast<const uint8_t*>(from);
  for (size_t i = 0; i < to.size(); ++i) to[i] = table[codes[i]];
}

template <typename From, typename To>
void Cast(const void* from, std::span<To> to) {
  std::copy_n(static_cast<const From*>(from), to.size(), to.begin());
}

template <typename To>
void CastIntegers(ElementType type, const void* from, std::span<To> to) {
  switch (type) {
    case ElementType::kI64:
      return Cast<int64_t>(from, to);
    case ElementType::kI32:
      return Cast<int32_t>(from, to);
    case ElementType::kI16:
      return Cast<int16_t>(from, to);
    case ElementType::kI8:
      return Cast<int8_t>(from, to);
    case ElementType::kU64:
      return Cast<uint64_t>(from, to);
    case ElementType::kU32:
      return Cast<uint32_t>(from, to);
    case ElementType::kU16:
      return Cast<uint16_t>(from, to);
    default:
      return Cast<uint8_t>(from, to);
  }
}

}  // namespace

std::string_view NameOf(ElementType type) {
  return kTypes[static_cast<size_t>(type)].name;
}

ElementType ElementTypeNamed(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &Description::name);
  return found == kTypes.end()
             ? ElementType::kOther
             : static_cast<ElementType>(found - kTypes.begin());
}

int64_t SizeOf(ElementType type) {
  return kTypes[static_cast<size_t>(type)].bytes;
}

void ToFloats(ElementType type, const void* from, std::span<float> to) {
  const int64_t count = std::ssize(to);
  switch (type) {
    case ElementType::kF64:
      return Cast<double>(from, to);
    case ElementType::kF32:
      return Cast<float>(from, to);
    case ElementType::kBF16:
      return ConvertRow(DType::kBF16, from, DType::kF32, to.data(), count);
    case ElementType::kF16:
      return HalfToFloat(static_cast<const uint16_t*>(from), to.data(), count);
    case ElementType::kF8E4M3:
      return LookUp<E4M3::ToFloat>(from, to);
    case ElementType::kF8E5M2:
      return LookUp<FromE5M2>(from, to);
    case ElementType::kF8E8M0:
      return LookUp<E8M0ToFloat>(from, to);
    default:
      return CastIntegers(type, from, to);
  }
}

void ToIntegers(ElementType type, const void* from, std::span<int64_t> to) {
  CastIntegers(type, from, to);
}

}  // namespace moe

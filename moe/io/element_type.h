// The element types of safetensors files, and their values as numbers.

#ifndef MOE_IO_ELEMENT_TYPE_H_
#define MOE_IO_ELEMENT_TYPE_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

namespace moe {

enum class ElementType : uint8_t {
  kF64,
  kF32,
  kBF16,
  kF16,
  kF8E4M3,
  kF8E5M2,
  kF8E8M0,
  kI64,
  kI32,
  kI16,
  kI8,
  kU64,
  kU32,
  kU16,
  kU8,
  kBool,
  kOther,  // Can be listed, but not read as numbers.
};

// As the format spells it, such as "BF16".
std::string_view NameOf(ElementType type);
ElementType ElementTypeNamed(std::string_view name);

// In bytes; 0 for kOther.
int64_t SizeOf(ElementType type);

constexpr bool IsFloat(ElementType type) { return type < ElementType::kI64; }
constexpr bool IsInteger(ElementType type) {
  return !IsFloat(type) && type != ElementType::kOther;
}

template <typename T>
constexpr ElementType ElementTypeOf() {
  if constexpr (std::is_same_v<T, double>) return ElementType::kF64;
  if constexpr (std::is_same_v<T, float>) return ElementType::kF32;
  if constexpr (std::is_same_v<T, int64_t>) return ElementType::kI64;
  if constexpr (std::is_same_v<T, int32_t>) return ElementType::kI32;
  if constexpr (std::is_same_v<T, uint64_t>) return ElementType::kU64;
  if constexpr (std::is_same_v<T, uint32_t>) return ElementType::kU32;
  if constexpr (std::is_same_v<T, uint8_t>) return ElementType::kU8;
  return ElementType::kOther;
}

// `from` holds to.size() aligned elements, of any type but kOther.
void ToFloats(ElementType type, const void* from, std::span<float> to);
// The same for an integer type.
void ToIntegers(ElementType type, const void* from, std::span<int64_t> to);

}  // namespace moe

#endif  // MOE_IO_ELEMENT_TYPE_H_

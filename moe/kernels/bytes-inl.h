// The byte operations that the formats' vector decoders share.

#if defined(MOE_KERNELS_BYTES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOE_KERNELS_BYTES_INL_H_
#undef MOE_KERNELS_BYTES_INL_H_
#else
#define MOE_KERNELS_BYTES_INL_H_
#endif

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "moe/kernels/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

using Bytes = hn::Vec<ByteTag>;
using Shorts = hn::Vec<Int16Tag>;

template <typename V>
HWY_INLINE Bytes AsBytes(V v) {
  return hn::BitCast(ByteTag(), v);
}

template <typename V>
HWY_INLINE Shorts AsShorts(V v) {
  return hn::BitCast(Int16Tag(), v);
}

HWY_INLINE Bytes Byte(uint8_t value) { return hn::Set(ByteTag(), value); }

// Each byte's high nibble in its low bits. The high bits are not cleared.
HWY_INLINE Bytes HighNibbles(Bytes bytes) {
  return AsBytes(hn::ShiftRight<4>(hn::BitCast(Uint16Tag(), bytes)));
}

HWY_INLINE Bytes Lookup16(const void* table, Bytes nibbles) {
  return hn::TableLookupBytes(
      hn::LoadDup128(ByteTag(), static_cast<const uint8_t*>(table)),
      hn::And(nibbles, Byte(15)));
}

// The even bytes of `high` and `low` as 16-bit values, and the odd bytes.
HWY_INLINE Shorts JoinEven(Bytes high, Bytes low) {
  return hn::OrAnd(hn::ShiftLeft<8>(AsShorts(high)), AsShorts(low),
                   hn::Set(Int16Tag(), 0xFF));
}
HWY_INLINE Shorts JoinOdd(Bytes high, Bytes low) {
  const Shorts shifted =
      AsShorts(hn::ShiftRight<8>(hn::BitCast(Uint16Tag(), low)));
  return hn::OrAnd(shifted, AsShorts(high), hn::Set(Int16Tag(), -256));
}

template <typename V>
HWY_INLINE Words AsWords(V v) {
  return hn::BitCast(WordTag(), v);
}

// Needs kHasWideLookup. The low 7 bits of `indices` count.
HWY_INLINE Bytes Lookup128(const uint8_t* table, Bytes indices) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  const ByteTag d;
  return hn::TwoTablesLookupLanes(d, hn::LoadU(d, table),
                                  hn::LoadU(d, table + 64),
                                  hn::IndicesFromVec(d, indices));
#else
  static_cast<void>(table);
  return indices;  // Not reached.
#endif
}

// Byte `index` of each word, as a signed value.
HWY_INLINE Ints SignedByte(Words words, int index) {
  return hn::ShiftRight<24>(
      hn::ShiftLeftSame(hn::BitCast(IntTag(), words), 24 - 8 * index));
}

// Emits one step, or two if the instruction needs the values widened.
template <Instruction kInstruction, typename Emit>
HWY_INLINE void EmitBf16Pairs(Words pairs, const Emit& emit) {
  if (kInstruction == Instruction::kBF16Dot) return emit(pairs);
  emit(hn::ShiftLeft<16>(pairs));
  emit(hn::And(pairs, hn::Set(WordTag(), 0xFFFF0000U)));
}

template <Instruction kInstruction, typename Emit>
HWY_INLINE void EmitBf16Bytes(Bytes high, Bytes low, const Emit& emit) {
  EmitBf16Pairs<kInstruction>(AsWords(JoinEven(high, low)), emit);
  EmitBf16Pairs<kInstruction>(AsWords(JoinOdd(high, low)), emit);
}

template <int kSize, typename ByteAt>
constexpr std::array<uint8_t, kSize> ByteTable(ByteAt byte_at) {
  std::array<uint8_t, kSize> bytes{};
  for (int i = 0; i < kSize; ++i) bytes[i] = static_cast<uint8_t>(byte_at(i));
  return bytes;
}

// One byte of the bf16 form of each of kSize values.
template <int kSize, typename ValueOf>
constexpr std::array<uint8_t, kSize> Bf16Bytes(int shift, ValueOf value_of) {
  return ByteTable<kSize>(
      [&](int i) { return std::bit_cast<uint32_t>(value_of(i)) >> shift; });
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // MOE_KERNELS_BYTES_INL_H_

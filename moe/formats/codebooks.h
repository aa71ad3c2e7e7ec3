// What the 4-bit codes stand for. Part of the stored formats: these numbers
// must never change.

#ifndef MOE_FORMATS_CODEBOOKS_H_
#define MOE_FORMATS_CODEBOOKS_H_

#include <cstdint>

namespace moe {

// Eight tables of sixteen 8-bit values, all multiples of one base table. A CPU
// that can look up 128 bytes does so; another looks up 16 and multiplies.
struct Codebook {
  static constexpr int kTables = 8;
  static constexpr int kCodes = 16;

  // Rounds as the fixed-point multiply instructions do.
  constexpr int Value(int table, int code) const {
    return (base[code] * multipliers[table] + 64) >> 7;
  }

  int8_t base[kCodes];
  int16_t multipliers[kTables];  // In 128ths.
};

// Fitted by Lloyd's method to groups of 16 normal values with a deviation of
// kInt4Deviation. The base is lopsided, so a negative multiplier is a new
// table.
inline constexpr Codebook kInt4Codebook = {
    {-94, -74, -59, -47, -35, -24, -13, -2, 9, 20, 33, 46, 61, 79, 101, 127},
    {79, 91, 109, 128, -79, -91, -109, -128}};
inline constexpr float kInt4Deviation = 37.35F;

// Table n holds the E2M1 values times kMxfp4Unit / 2^n, exactly, for n below
// kMxfp4Window. The other tables are zero.
inline constexpr Codebook kMxfp4Codebook = {
    {0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96},
    {128, 64, 32, 16}};
inline constexpr float kMxfp4Unit = 16;
inline constexpr int kMxfp4Window = 4;
inline constexpr int64_t kMxfp4Group = 32;  // Weights that share an exponent.

// In int4, the 16 weights at one byte position of this many weights share a
// table.
inline constexpr int64_t kInt4Run = 64;

// An int8 code is stored with this added.
inline constexpr int kInt8Offset = 128;

}  // namespace moe

#endif  // MOE_FORMATS_CODEBOOKS_H_

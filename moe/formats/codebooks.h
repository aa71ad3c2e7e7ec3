// What the 4-bit codes stand for. Part of the stored formats: these numbers
// must never change.

#ifndef MOE_FORMATS_CODEBOOKS_H_
#define MOE_FORMATS_CODEBOOKS_H_

#include <cstdint>

namespace moe {

// Tables of sixteen 8-bit values, all multiples of one base table.
struct Codebook {
  static constexpr int kTables = 16;
  static constexpr int kCodes = 16;

  constexpr int Value(int table, int code) const {
    return (base[code] * multipliers[table] + 64) >> 7;
  }

  int8_t base[kCodes];
  int16_t multipliers[kTables];  // In 128ths.
};

// Fitted by Lloyd's method to groups of 16 normal values. The base is lopsided,
// so a negative multiplier is a new table: table t ^ 4 is the exact negative of
// table t. Files of version 1 use only the first eight.
inline constexpr Codebook kInt4Codebook = {
    {-94, -74, -59, -47, -35, -24, -13, -2, 9, 20, 33, 46, 61, 79, 101, 127},
    {79, 91, 109, 128, -79, -91, -109, -128,  //
     71, 85, 98, 118, -71, -85, -98, -118}};

inline constexpr int64_t kMxfp4Group = 32;  // Weights that share an exponent.

// In int4, the 16 weights at one byte position of this many weights share a
// table.
inline constexpr int64_t kInt4Run = 64;

// An int8 code is stored with this added.
inline constexpr int kInt8Offset = 128;

}  // namespace moe

#endif  // MOE_FORMATS_CODEBOOKS_H_

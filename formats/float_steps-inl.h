// For decoders that compute their weights as floats.

#if defined(FORMATS_FLOAT_STEPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FORMATS_FLOAT_STEPS_INL_H_
#undef FORMATS_FLOAT_STEPS_INL_H_
#else
#define FORMATS_FLOAT_STEPS_INL_H_
#endif

#include "moe/kernels/bytes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moe::HWY_NAMESPACE {

// Emits the steps of two neighbouring weights, which bf16 must hold exactly.
template <Instruction kInstruction, typename Emit>
HWY_INLINE void EmitFloats(Floats first, Floats second, const Emit& emit) {
  if constexpr (kInstruction == Instruction::kBF16Dot) {
    emit(hn::Or(hn::ShiftRight<16>(AsWords(first)), AsWords(second)));
  } else {
    emit(AsWords(first));
    emit(AsWords(second));
  }
}

}  // namespace moe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // FORMATS_FLOAT_STEPS_INL_H_

// Matmuls on the tensor cores.
#pragma once

#include "recurrence/matmul.cuh"

// `sum` is {upper row, lower row} x {column 2 * (lane % 4), the next column}.
#define JC_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

inline void Mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (kIsSame<Operand, Half>) {
    JC_MMA("m16n8k16", "f16");
  } else {
    JC_MMA("m16n8k16", "bf16");
  }
}

// Multiplies a lane's 8 columns by `weight(row, column)` in TF32, which has float32's range.
template <typename Function>
void MmaInTf32(float (&sum)[4], Function weight, const Pack<Operand, 8>& operands) {
  const auto rounded = [&](int row, int column) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(weight(row, column)));
    return bits;
  };
#pragma unroll
  for (int n = 0; n < 8; n += 2) {
    const uint4 a = {rounded(0, n), rounded(1, n), rounded(0, n + 1), rounded(1, n + 1)};
    const uint32_t b0 = __float_as_uint(operands[n]), b1 = __float_as_uint(operands[n + 1]);
    JC_MMA("m16n8k8", "tf32");
  }
}
#undef JC_MMA

// The scale of a warp's float32 weights. Scaled to fit an outlier, the other weights would
// underflow float16. So a warp with an outlier streams its weights from L2 at each step, and
// multiplies in TF32.
class WeightScale : public Scale {
 public:
  WeightScale() = default;
  explicit WeightScale(float magnitude)
      : Scale(magnitude > kMaxHeldWeight ? kStreamed : For(magnitude)) {}

  bool IsStreamed() const { return kIsScaled && factor == kStreamed.factor; }

 private:
  static constexpr float kMaxHeldWeight = 0x1p12f;
  static constexpr Scale kStreamed = {0x1p-15f, 0x1p15f};  // It undoes the operands' scale.
};

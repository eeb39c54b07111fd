// What every product is made of: a matrix in memory, the tensor cores, and sums in a fixed order.
#pragma once

#include "place.cuh"

// Product `k`'s matrix for this team, in which weights past the real widths are 0.
template <int k>
class Matrix {
  static constexpr ProductShape kShape = kLayer.products[k];

 public:
  explicit Matrix(const Arguments& arguments)
      : weights_(static_cast<const Element*>(arguments.weights[k]) +
                 Network(arguments) * kShape.gates * kShape.result_units * kShape.operand_units) {}

  // The weights to one unit of a gate, from `N` neighbouring units.
  template <int N>
  Pack<Element, N> Load(int gate, int to, int from) const {
    const int index = (gate * kShape.result_units + to) * kShape.operand_units + from;
    const bool is_real = (kShape.result_units == kTiling.Units() && !kIsGrid) ||
                         (gate < kShape.gates && to < kShape.result_units);
    const bool has_source =
        (kShape.operand_units == kTiling.Units() && !kIsGrid) || from < kShape.operand_units;
    return is_real && has_source ? *reinterpret_cast<const Pack<Element, N>*>(weights_ + index)
                                 : Pack<Element, N>{};
  }

 private:
  // A grid pads its tiles, even where every unit is real.
  static constexpr bool kIsGrid = kTiling.exchange == Exchange::kGrid;

  const Element* weights_;
};

// `sum` is {upper row, lower row} x {column 2 * (lane % 4), the next column}.
inline void Mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define JC_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kIsSame<Operand, Half>) {
    JC_MMA("f16");
  } else {
    JC_MMA("bf16");
  }
#undef JC_MMA
}

// Adds up `part(0)` to `part(kParts - 1)`. Always in one order, so that results repeat bit for bit.
template <int kParts, int N, typename Function>
void AddUp(float (&total)[N], Function part) {
  constexpr int kChains = kParts < 4 ? 1 : 2;
  float chains[kChains][N];
#pragma unroll
  for (int n = 0; n < kParts; ++n) {
    const Pack<float, N> values = part(n);
#pragma unroll
    for (int i = 0; i < N; ++i)
      chains[n % kChains][i] = n < kChains ? values[i] : chains[n % kChains][i] + values[i];
  }
#pragma unroll
  for (int i = 0; i < N; ++i)
    total[i] = kChains == 1 ? chains[0][i] : chains[0][i] + chains[kChains - 1][i];
}

// A part of a step that joins the units, such as a matmul. An emitted cell lists its stages.
#pragma once

struct Stage {
  // `kProduct` is a matmul, and `kKeep` gives each unit its own operands back.
  enum Kind { kProduct, kSum, kMax, kKeep } kind;
  int index;  // among the matmuls, or among the reductions
  int first_operand, operands, results;

  constexpr bool IsReduction() const { return kind == kSum || kind == kMax; }
};

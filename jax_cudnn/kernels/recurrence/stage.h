// A part of a step that a unit can't do alone. An emitted cell lists its own.
#pragma once

struct Stage {
  enum Kind { kProduct, kSum, kMax, kKeep } kind;
  int index;  // among the products, or among the reductions
  int first_operand, operands, results;

  constexpr bool IsReduction() const { return kind == kSum || kind == kMax; }
};

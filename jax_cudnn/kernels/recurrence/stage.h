// A part of a step that joins the units, such as a product. An emitted cell lists its stages.
#pragma once

struct Stage {
  enum Kind { kProduct, kSum, kMax, kKeep } kind;
  int index;  // among the products, or among the reductions
  int first_operand, operands, results;

  constexpr bool IsReduction() const { return kind == kSum || kind == kMax; }
};

#include "recurrence/problem.h"

#include <algorithm>
#include <span>

namespace jax_cudnn::recurrence {
namespace {

// These limits are far above what any GPU holds. They keep the layouts' arithmetic within 32 bits.
constexpr int kMaxHidden = 1 << 14, kMaxGates = 32, kMaxReductions = 32;
constexpr int kMaxInnerBatch = 1 << 24, kMaxInputs = 1 << 12;

void AddArrays(std::span<const int64_t> fields, Layer& layer) {
  for (; fields.size() >= 5; fields = fields.subspan(5)) {
    const int64_t role = fields[0], type = fields[1], planes = fields[2];
    Require(role >= 0 && role < kRoles && type >= 0 && type <= int(Type::kBFloat16) && planes > 0 &&
                planes <= kMaxGates && layer.lists[role].count < kMaxArrays,
            "the list of arrays is malformed");
    Arrays& list = layer.lists[role];
    list.arrays[list.count++] = {Type(type), int(planes), fields[3] != 0, fields[4] != 0};
  }
}

}  // namespace

Layer LayerOf(int64_t hidden, const Matmuls& matmuls, int64_t reductions, int64_t reduction_size,
              bool is_exact) {
  Require(matmuls.size() <= kMaxMatmuls, "a cell has up to ", kMaxMatmuls, " matmuls");
  for (const int64_t count : {reductions, reduction_size})
    Require(count >= 0 && count <= kMaxReductions, "a cell has up to ", kMaxReductions,
            " reductions, of as many operands");
  const auto checked = [](int64_t units, int64_t most) {
    Require(units > 0 && units <= most && units % kUnitAlignment == 0,
            "a width must be a multiple of ", kUnitAlignment, " up to ", most, ", got ", units);
    return int(units);
  };
  Layer layer{};
  layer.hidden = checked(hidden, kMaxHidden);
  layer.directions = 1;
  layer.is_exact = is_exact;
  layer.reductions = reductions, layer.reduction_size = reduction_size;
  for (const auto& [gates, operand_units, result_units] : matmuls) {
    Require(gates > 0 && gates <= kMaxGates, "a matmul can't have ", gates, " gates");
    layer.matmuls[layer.matmul_count++] = {int(gates), checked(operand_units, hidden),
                                           checked(result_units, hidden)};
  }
  return layer;
}

Layer Problem::ToLayer() const {
  Require(directions == 1 || directions == 2, "there are 1 or 2 directions");
  Require(!has_exact_matmuls || dtype == "float32", "exact matmuls need float32");
  Layer layer = LayerOf(hidden, matmuls, reductions, reduction_size, has_exact_matmuls);
  layer.directions = directions;
  layer.starts_reversed = starts_reversed;
  layer.has_skips = has_skips, layer.has_resets = has_resets;
  layer.is_training = is_training, layer.is_backward = is_backward;
  Require(inner_batch >= 0 && inner_batch <= kMaxInnerBatch &&
              batch % std::max<int64_t>(inner_batch, 1) == 0,
          "inner_batch must divide the batch, and be at most ", kMaxInnerBatch);
  layer.inner_batch = inner_batch;
  AddArrays(arrays, layer);
  if (feed_inputs != 0) {
    const int bytes = dtype == "float32" ? 4 : 2;
    Require(feed_inputs > 0 && feed_inputs <= kMaxInputs && feed_inputs * bytes % 16 == 0 &&
                !is_backward && !has_exact_matmuls && !matmuls.empty(),
            "this pass can't multiply ", feed_inputs, " inputs itself");
    layer.feed = {int(feed_inputs), bytes}, layer.lists[kInputs] = {};
  }
  return layer;
}

std::string Problem::ToString() const {
  return Concat(cell_name, is_backward ? " backward " : " forward ", dtype, " members=", members,
                " batch=", batch, " hidden=", hidden, " directions=", directions,
                has_exact_matmuls ? " exact" : "",
                feed_inputs ? Concat(" inputs=", feed_inputs) : "");
}

}  // namespace jax_cudnn::recurrence

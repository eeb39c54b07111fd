// The handler that finds matrices' gradients.
#include "handlers.h"
#include "jit/plans.h"
#include "recurrence/buffers.h"
#include "recurrence/gradients/layout.h"

namespace jax_cudnn::recurrence {

// From `(dgates, *factors)` to each factor's gradient, as a share for each split of the rows.
void MatrixGradients(Call& call) {
  const auto number = [&](const char* key) { return Narrow(call.Attribute<int64_t>(key), key); };
  const int columns = number("tile_columns");
  const Shape all = ShapeOf(call.Operand(0), "dgates", 3);
  call.describe = [all] { return Concat("matrices' gradients of ", ToString(all)); };
  GradientArguments arguments{};
  auto& [rows, directions, gates, split_rows, column_tiles, dgates, factors] = arguments;
  rows = Narrow(2 * all[0], "twice the rows") / 2, directions = Narrow(all[1], "the directions");
  gates = Narrow(all[2], "the gates"), split_rows = number("split_rows");
  Require(columns > 0 && split_rows > 0 && call.OperandCount() <= 3, "the tiling is malformed");
  const int splits = (rows - 1) / split_rows + 1;

  Buffers buffers(call);
  const DataType dtype = TypeOf(std::string(call.Attribute<std::string_view>("dtype")));
  const auto next = [&](Use use, const char* name, const Shape& shape, int multiple = 4) {
    Require(shape.back() % multiple == 0, name, " must be a multiple of ", multiple, " wide");
    return buffers.Next(use, name, use == Use::kResult ? DataType::F32 : dtype, shape, multiple);
  };
  dgates = next(Use::kOperand, "dgates", all, 16 / xla::ffi::ByteWidth(dtype));
  factors[1].directions = 1;
  for (size_t n = 1; n < call.OperandCount(); ++n) {
    const Shape own = ShapeOf(call.Operand(n), "a factor", 3);
    const int width = Narrow(own[2], "a width"), own_directions = own[1] == 1 ? 1 : directions;
    factors[n - 1] = {
        width, own_directions, next(Use::kOperand, "a factor", {rows, own_directions, width}),
        static_cast<float*>(next(Use::kResult, "a gradient", {splits, directions, gates, width}))};
  }
  buffers.RequireNoMore();
  column_tiles = CeilDiv(factors[0].width + factors[1].width, columns);
  const int64_t blocks = int64_t{column_tiles} * CeilDiv(gates, kTileGates) * directions * splits;

  const jit::Source source = {"recurrence_gradients",
                              std::string(call.Attribute<std::string_view>("source"))};
  const jit::Kernel kernel = jit::PlanFor(source.Text(), [&] {
    // While executing, XLA may be recording the stream, which then can't be waited for.
    return jit::Kernel(source, "sm_90a", call.is_initializing ? call.stream : nullptr);
  });
  const jit::Grid grid = {Narrow(blocks, "the number of blocks"), 1, kGradientThreads,
                          kGradientSharedBytes, false};
  if (!call.is_initializing) kernel.Launch(grid, &arguments, call.stream);
}

}  // namespace jax_cudnn::recurrence

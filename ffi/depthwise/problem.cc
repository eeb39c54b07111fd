#include "depthwise/problem.h"

#include <algorithm>
#include <bit>

#include "common/tensor.h"

namespace jax_cudnn::depthwise {
namespace {

void RequireWithin(const char* name, int64_t value, int64_t least, int64_t most) {
  Require(least <= value && value <= most, name, " must be from ", least, " to ", most, ", got ",
          value);
}

std::string Preamble(const std::string& dtype) {
  return Concat("#include \"depthwise/form.h\"\n#include \"common/types.cuh\"\n",
                "using namespace jax_cudnn::depthwise;\nusing Element = ", ElementOf(dtype), ";\n");
}

std::string Pair(const Form& form, int Axis::* field) {
  return Concat(form.rows.*field, "x", form.columns.*field);
}

}  // namespace

// The limits keep every position within 32 bits. Python has them too, and explains them.
void Problem::Check() const {
  for (const Axis& axis : {form.rows, form.columns}) {
    RequireWithin("a window", axis.window, 1, 128);
    RequireWithin("a stride", axis.stride, 1, 64);
    RequireWithin("a dilation", axis.dilation, 1, 1 << 16);
    RequireWithin("padding", axis.before, -(1 << 28), 1 << 28);
    RequireWithin("a tile's side", axis.tile, 1, 64);
  }
  const auto [fewer, more] = std::minmax(form.x_channels, form.y_channels);
  Require(fewer > 0 && more % fewer == 0, "the channels of x or y must divide the other's");
  RequireWithin("the size of w", int64_t{more} * form.Taps(), 1, 1 << 30);
  RequireWithin("vector", form.vector, 1, dtype == "float32" ? 4 : 8);
  Require(std::has_single_bit(unsigned(form.vector)) &&
              (fewer == more ? more : more / fewer) % form.vector == 0,
          "vector must be a power of two that divides the channels, or their multiplier");
  RequireWithin("lanes", form.lanes, 1, 1024);
  RequireWithin("teams", form.teams, 1, 1024 / form.lanes);
  RequireWithin("blocks", form.blocks, 1, 32);
  RequireWithin("waves", waves, 1, 1024);
  Require(form.finds_y != (form.finds_dx || form.finds_dw), "a pass finds y, or else gradients");
  Require(form.finds_y || !(form.has_bias || form.has_residual || form.has_relu),
          "only the forward pass has an epilogue");
  Require(!form.finds_dw || form.Summands() == 1, "a multiplier's gradients take a pass each");
}

std::array<int, 22> Problem::Fields() const {
  const Axis &r = form.rows, &c = form.columns;
  return {r.window,          r.stride,        r.dilation,    r.before,      r.tile,
          c.window,          c.stride,        c.dilation,    c.before,      c.tile,
          form.x_channels,   form.y_channels, form.vector,   form.lanes,    form.teams,
          form.blocks,       form.finds_y,    form.finds_dx, form.finds_dw, form.has_bias,
          form.has_residual, form.has_relu};
}

jit::Source Problem::Source() const {
  const char* name = form.finds_y     ? "depthwise_forward"
                     : !form.finds_dw ? "depthwise_input_gradient"
                     : !form.finds_dx ? "depthwise_weight_gradient"
                                      : "depthwise_gradients";
  std::string fields;
  for (const int field : Fields()) fields += Concat(field, ", ");
  return {name, Concat(Preamble(dtype), "constexpr Form kForm = {", fields, "};\n",
                       "#include \"depthwise/kernel.cuh\"\n")};
}

jit::Source Problem::SourceOfTotal() const {
  return {"depthwise_weight_gradient_sum", Preamble(dtype) + "#include \"depthwise/total.cuh\"\n"};
}

std::string Problem::ToString() const {
  return Concat("depthwise ", dtype, " channels=", form.x_channels, "->", form.y_channels,
                " window=", Pair(form, &Axis::window), " stride=", Pair(form, &Axis::stride),
                " dilation=", Pair(form, &Axis::dilation), " before=", Pair(form, &Axis::before),
                form.has_bias ? " bias" : "", form.has_residual ? " residual" : "",
                form.has_relu ? " relu" : "");
}

std::string Problem::TilingName() const {
  const char* pass = form.finds_y     ? "forward"
                     : !form.finds_dw ? "backward_data"
                     : !form.finds_dx ? "backward_weights"
                                      : "backward";
  return Concat(pass, ":vector=", form.vector, ",rows=", form.rows.tile,
                ",columns=", form.columns.tile, ",lanes=", form.lanes, ",teams=", form.teams,
                ",blocks=", form.blocks, ",waves=", waves);
}

}  // namespace jax_cudnn::depthwise

#include "handlers.h"

#include "common/plan_cache.h"
#include "fused/plan.h"

namespace jax_cudnn::fused {
namespace {

// Checks a pass's buffers against the shape of y, and fills in its arguments.
class Pass {
 public:
  Pass(Call& call, const Buffer& y, bool backward) : call_(call), y_(ShapeOf(y, "y", 5)) {
    problem_ = {.mode = std::string(call.Attribute<std::string_view>("mode")),
                .dtype = y.element_type(),
                .members = Narrow(y_[0], "the number of members"),
                .batch = Narrow(y_[2], "the batch size"),
                .directions = y_[3],
                .hidden = y_[4],
                .backward = backward,
                .tiling = std::string(call.Attribute<std::string_view>("tiling"))};
    call.describe = [problem = problem_] { return problem.ToString(); };
    Require(problem_.directions <= 2, "there are at most 2 directions");
    arguments.steps = Narrow(y_[1] + 8, "the number of steps") - 8;  // the kernels look ahead
    arguments.batch = int(problem_.batch);
    arguments.directions = int(problem_.directions);
    arguments.starts_reversed = call.Attribute<bool>("starts_reversed");
    arguments.cell = {call.Attribute<float>("clip_low"), call.Attribute<float>("clip_high"),
                      call.Attribute<bool>("clip_nan"), problem_.mode == "relu"};
    arguments.y = Checked(y, "y", problem_.dtype, y_);
  }

  bool IsLstm() const { return problem_.mode == "lstm"; }
  int64_t Gates() const { return IsLstm() || problem_.mode == "gru" ? 4 : 1; }

  void SetCommon(const Buffer& weights, const Buffer& weight_scale, const Buffer& flags) {
    const auto [m, t, b, d, h] = Sizes();
    const DataType dtype = problem_.dtype == DataType::F32 ? DataType::F16 : problem_.dtype;
    arguments.weights =
        Checked(weights, "weights", dtype,
                problem_.backward ? Shape{m, d, h, h, Gates()} : Shape{m, d, h, Gates(), h});
    arguments.weight_scale = Floats(weight_scale, "weight_scale", {m, d});
    arguments.flags = static_cast<uint8_t*>(Checked(flags, "flags", DataType::U8, {m, t, b, d}));
  }

  void SetStates(const Buffer& h_in, const Buffer& c_in, const Buffer& h_out, const Buffer& c_out) {
    const auto [m, t, b, d, h] = Sizes();
    const Shape h_shape = {m, d, b, h}, c_shape = {m, d, b, IsLstm() ? h : 0};
    arguments.h_in = Floats(h_in, "h", h_shape), arguments.h_out = Floats(h_out, "h", h_shape);
    arguments.c_in = Floats(c_in, "c", c_shape), arguments.c_out = Floats(c_out, "c", c_shape);
  }

  void SetBias(const Buffer& bias) {
    const auto [m, t, b, d, h] = Sizes();
    arguments.bias = Floats(
        bias, "bias", problem_.backward ? Shape{m, d, b, h, Gates()} : Shape{m, d, h, Gates()});
  }

  void* PerUnit(const Buffer& buffer, const char* name) const {
    return Checked(buffer, name, problem_.dtype, y_);
  }

  void* PerGate(const Buffer& buffer, const char* name) const {
    const auto [m, t, b, d, h] = Sizes();
    return Checked(buffer, name, problem_.dtype, {m, t, b, d, h, Gates()});
  }

  void Run() const {
    CachedPlan(call_.device, problem_, [&] {
      return Plan(call_.device, problem_);
    }).Launch(arguments, call_.device.stream());
  }

  Arguments arguments{};

 private:
  std::array<int64_t, 5> Sizes() const { return {y_[0], y_[1], y_[2], y_[3], y_[4]}; }

  static void* Checked(const Buffer& buffer, const char* name, DataType dtype, const Shape& shape) {
    RequireType(buffer, name, dtype, shape);
    const bool needs_alignment = buffer.size_bytes() % 16 == 0;  // the others are read by element
    Require(!needs_alignment || reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 == 0, name,
            " must be aligned to 16 bytes");
    return buffer.untyped_data();
  }

  static float* Floats(const Buffer& buffer, const char* name, const Shape& shape) {
    return static_cast<float*>(Checked(buffer, name, DataType::F32, shape));
  }

  Call& call_;
  Shape y_;
  Problem problem_;
};

}  // namespace

// Inference passes an empty `previous_h`, and then nothing is kept.
void Forward(Call& call) {
  const auto [from_input, weights, weight_scale, bias, flags, h, c] = call.Operands<7>();
  const auto [y, final_h, final_c, activations, previous_h, previous_c] = call.Results<6>();
  Pass pass(call, y, /*backward=*/false);
  pass.SetCommon(weights, weight_scale, flags);
  pass.SetStates(h, c, final_h, final_c);
  pass.SetBias(bias);
  pass.arguments.from_input = pass.PerGate(from_input, "from_input");
  if (previous_h.element_count()) {
    pass.arguments.previous_h = pass.PerUnit(previous_h, "previous_h");
    if (pass.IsLstm()) pass.arguments.previous_c = pass.PerUnit(previous_c, "previous_c");
    if (pass.Gates() > 1) pass.arguments.activations = pass.PerGate(activations, "activations");
  }
  pass.Run();
}

// `previous` is the LSTM's previous c, and any other cell's previous h.
void Backward(Call& call) {
  const auto [activations, previous, weights, weight_scale, flags, dy, dfinal_h, dfinal_c] =
      call.Operands<8>();
  const auto [dfrom_input, dbias, dh, dc] = call.Results<4>();
  Pass pass(call, dy, /*backward=*/true);
  pass.SetCommon(weights, weight_scale, flags);
  pass.SetStates(dfinal_h, dfinal_c, dh, dc);
  pass.SetBias(dbias);
  pass.arguments.from_input = pass.PerGate(dfrom_input, "dfrom_input");
  pass.arguments.activations = pass.PerGate(activations, "activations");
  pass.arguments.previous_h = pass.arguments.previous_c = pass.PerUnit(previous, "previous");
  pass.Run();
}

}  // namespace jax_cudnn::fused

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
                .clips = call.Attribute<bool>("clip"),
                .backward = backward,
                .tiling = std::string(call.Attribute<std::string_view>("tiling"))};
    call.describe = [problem = problem_] { return problem.ToString(); };
    Require(problem_.directions <= 2, "there are at most 2 directions");
    Require(problem_.hidden % kUnitAlignment == 0, "the hidden size must be a multiple of ",
            kUnitAlignment);
    arguments.hidden = Narrow(problem_.hidden, "the hidden size");
    arguments.steps = Narrow(y_[1] + 8, "the number of steps") - 8;  // the kernels look ahead
    arguments.batch = int(problem_.batch);
    arguments.directions = int(problem_.directions);
    arguments.starts_reversed = call.Attribute<bool>("starts_reversed");
    arguments.cell = {call.Attribute<float>("clip_low"), call.Attribute<float>("clip_high"),
                      call.Attribute<bool>("clip_nan"), problem_.mode == "relu"};
    arguments.y = Checked(y, "y", problem_.dtype, y_);
  }

  bool IsLstm() const { return problem_.mode == "lstm"; }
  bool IsGru() const { return problem_.mode == "gru"; }
  int64_t Gates() const { return IsLstm() ? 4 : IsGru() ? 3 : 1; }

  void SetCommon(const Buffer& weights, const Buffer& biases, const Buffer& flags) {
    const auto [m, t, b, d, h] = Sizes();
    arguments.weights = Checked(weights, "weights", problem_.dtype, {m, d, Gates() * h, h});
    arguments.biases =
        Floats(biases, "biases",
               problem_.backward ? Shape{m, d, b, 2, Gates() * h} : Shape{m, d, 2, Gates() * h});
    arguments.flags = static_cast<uint8_t*>(Checked(flags, "flags", DataType::U8, {m, t, b, d}));
  }

  void SetStates(const Buffer& h_in, const Buffer& c_in, const Buffer& h_out, const Buffer& c_out) {
    const auto [m, t, b, d, h] = Sizes();
    const Shape h_shape = {m, d, b, h}, c_shape = {m, d, b, IsLstm() ? h : 0};
    arguments.h_in = Floats(h_in, "h", h_shape), arguments.h_out = Floats(h_out, "h", h_shape);
    arguments.c_in = Floats(c_in, "c", c_shape), arguments.c_out = Floats(c_out, "c", c_shape);
  }

  void* Sequence(const Buffer& buffer, const char* name, int64_t planes = 1) const {
    const auto [m, t, b, d, h] = Sizes();
    return Checked(buffer, name, problem_.dtype, {m, t, b, d, planes * h});
  }

  void Run() const {
    Device& device = call_.device;
    const Plan& plan = CachedPlan(device, problem_, [&] { return Plan(device, problem_); });
    if (!call_.is_initializing) plan.Launch(arguments, device.stream());
  }

  Arguments arguments{};

 private:
  std::array<int64_t, 5> Sizes() const { return {y_[0], y_[1], y_[2], y_[3], y_[4]}; }

  void* Checked(const Buffer& buffer, const char* name, DataType dtype, const Shape& shape) const {
    RequireType(buffer, name, dtype, shape);
    const size_t alignment =
        dtype == DataType::U8 ? 1 : kUnitAlignment * xla::ffi::ByteWidth(dtype);
    Require(call_.is_initializing || buffer.size_bytes() == 0 ||
                reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment == 0,
            name, " must be aligned to ", alignment, " bytes");
    return buffer.untyped_data();
  }

  float* Floats(const Buffer& buffer, const char* name, const Shape& shape) const {
    return static_cast<float*>(Checked(buffer, name, DataType::F32, shape));
  }

  Call& call_;
  Shape y_;
  Problem problem_;
};

}  // namespace

// Inference passes an empty `previous_h`, and then nothing is kept.
void Forward(Call& call) {
  const auto [from_input, weights, biases, flags, h, c] = call.Operands<6>();
  const auto [y, final_h, final_c, sums, previous_h, previous_c] = call.Results<6>();
  Pass pass(call, y, /*backward=*/false);
  pass.SetCommon(weights, biases, flags);
  pass.SetStates(h, c, final_h, final_c);
  pass.arguments.from_input = pass.Sequence(from_input, "from_input", pass.Gates());
  if (previous_h.element_count()) {
    pass.arguments.previous_h = pass.Sequence(previous_h, "previous_h");
    if (pass.IsLstm()) pass.arguments.previous_c = pass.Sequence(previous_c, "previous_c");
    if (pass.Gates() > 1) pass.arguments.sums = pass.Sequence(sums, "sums", 4);
  }
  pass.Run();
}

// `previous` is the LSTM's previous c, and any other cell's previous h. Only a GRU has a
// `dfrom_state` that differs from `dfrom_input`. A plain cell passes y for its sums.
void Backward(Call& call) {
  const auto [sums, previous, weights, flags, dy, dfinal_h, dfinal_c] = call.Operands<7>();
  const auto [dfrom_input, dfrom_state, dbiases, dh, dc] = call.Results<5>();
  Pass pass(call, dy, /*backward=*/true);
  pass.SetCommon(weights, dbiases, flags);
  pass.SetStates(dfinal_h, dfinal_c, dh, dc);
  pass.arguments.from_input = pass.Sequence(dfrom_input, "dfrom_input", pass.Gates());
  if (pass.IsGru())
    pass.arguments.from_state = pass.Sequence(dfrom_state, "dfrom_state", pass.Gates());
  pass.arguments.sums = pass.Sequence(sums, "sums", pass.Gates() > 1 ? 4 : 1);
  (pass.IsLstm() ? pass.arguments.previous_c : pass.arguments.previous_h) =
      pass.Sequence(previous, "previous");
  pass.Run();
}

}  // namespace jax_cudnn::fused

#include "handlers.h"

#include "recurrence/plan.h"

namespace jax_cudnn::recurrence {
namespace {

constexpr int kMailRow = 128;  // bytes

enum class Use { kOperand, kResult };

DataType TypeOf(const std::string& dtype) {
  return dtype == "float16" ? DataType::F16 : dtype == "bfloat16" ? DataType::BF16 : DataType::F32;
}

DataType TypeOf(Type type) {
  return std::array{DataType::F32, DataType::F16, DataType::BF16}[int(type)];
}

struct Sizes {
  int64_t members, steps, batch;
};

// The first and last operands of both passes give the sizes that no attribute has. The last is a
// state. The first has a row for each step, or else is a clock: an unread array shaped [M, T].
Sizes SizesOf(const Call& call) {
  const Shape first = ShapeOf(call.Operand(0));
  const Shape state = ShapeOf(call.Operand(call.OperandCount() - 1), "a state", 4);
  const size_t time = first.size() == 6 ? 2 : 1;  // It has an inner batch.
  Require(first.size() > time && first[time] > 0, "the first operand must have steps, got ",
          ToString(first));
  return {state[0], first[time], state[2]};
}

// Takes a pass's buffers in order, and checks each against the problem.
class Pass {
 public:
  Pass(Call& call, bool is_backward) : call_(call) {
    call.describe = [problem = problem_] { return problem.ToString(); };
    Require(problem_.is_backward == is_backward, "is_backward doesn't match the handler");
    arguments_.steps = Narrow(sizes_.steps + 8, "the number of steps") - 8;  // Kernels look ahead.
    arguments_.batch = int(b_);
    if (layer_.lists[is_backward ? kOutputs : kInputs].count == 0)
      Next(Use::kOperand, "the clock", DataType::U8, {m_, sizes_.steps});
  }

  void TakeList(Use use, Role role, const char* name) {
    const Arrays& list = layer_.lists[role];
    for (int k = 0; k < list.count; ++k) {
      const auto& [type, planes, is_shared, is_present] = list.arrays[k];
      if (!is_present) continue;
      const Shape shape =
          is_shared ? Shape{m_, sizes_.steps, 1, d_, planes * h_} : Rows({planes * h_});
      arguments_.lists[role][k] = Next(use, name, TypeOf(type), shape);
    }
  }

  // Takes the operands that both passes read alike.
  void TakeFixed() {
    for (int k = 0; const auto& [gates, operand_units, result_units] : problem_.matmuls) {
      arguments_.weights[k++] = Next(Use::kOperand, "weights", TypeOf(problem_.dtype),
                                     {m_, d_, gates * result_units, operand_units});
    }
    if (problem_.has_skips || problem_.has_resets)
      arguments_.flags = Next(Use::kOperand, "flags", DataType::U8, Rows({}));
    arguments_.scalars = Floats(Use::kOperand, "scalars", Rows({Count("scalars")}));
    arguments_.constants =
        Floats(Use::kOperand, "constants", {m_, d_, b_, Count("constants") * h_});
  }

  void TakeResiduals(Use use) {
    TakeList(use, kSums, "sums");
    if (problem_.is_training) arguments_.totals = Floats(use, "totals", Rows({Count("totals")}));
    TakeList(use, kOldStates, "an old state");
  }

  void TakeBiases() {
    arguments_.biases = Floats(Use::kOperand, "biases", {m_, d_, Count("biases") * h_});
  }

  void TakeSummedGradients() {
    arguments_.biases = Floats(Use::kResult, "dbiases", {m_, d_, b_, Count("biases") * h_});
    arguments_.dconstants =
        Floats(Use::kResult, "dconstants", {m_, d_, b_, Count("constants") * h_});
  }

  // Takes the states and the mail, and runs the pass.
  void Run() {
    const int64_t states = Count("states");
    Require(states > 0 && states <= kMaxStates, "a cell has 1 to ", kMaxStates, " states");
    for (int n = 0; n < states; ++n) {
      arguments_.first_states[n] = Floats(Use::kOperand, "a state", {m_, d_, b_, h_});
      arguments_.last_states[n] = Floats(Use::kResult, "a state", {m_, d_, b_, h_});
    }
    const int64_t mail_bytes = ShapeOf(call_.Result(results_taken_), "mail", 2)[0] * kMailRow;
    void* mail = Next(Use::kResult, "mail", DataType::U32, {mail_bytes / kMailRow, kMailRow / 4});
    call_.RequireOperands(operands_taken_), call_.RequireResults(results_taken_);
    // While executing, XLA may be recording the stream, which then can't be waited for.
    const Plan plan = Plan::For(problem_, call_.is_initializing ? call_.stream : nullptr);
    Require(mail_bytes >= plan.team_mail_bytes(), "mail needs ", plan.team_mail_bytes(), " bytes");
    if (!call_.is_initializing)
      plan.Launch(arguments_, {static_cast<char*>(mail), size_t(mail_bytes)}, call_.stream);
  }

 private:
  int64_t Count(const char* name) const { return call_.Attribute<int64_t>(name); }

  // The shape of an array with a row for each step of each sequence.
  Shape Rows(const Shape& row) const {
    const int64_t inner = problem_.inner_batch, t = sizes_.steps;
    Shape shape = inner ? Shape{m_, b_ / inner, t, inner, d_} : Shape{m_, t, b_, d_};
    shape.insert(shape.end(), row.begin(), row.end());
    return shape;
  }

  void* Next(Use use, const char* name, DataType dtype, const Shape& shape) {
    const Buffer buffer =
        use == Use::kOperand ? call_.Operand(operands_taken_++) : call_.Result(results_taken_++);
    RequireType(buffer, name, dtype, shape);
    const size_t alignment =
        dtype == DataType::U8 ? 1 : kUnitAlignment * xla::ffi::ByteWidth(dtype);
    Require(call_.is_initializing ||
                reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment == 0,
            name, " must be aligned to ", alignment, " bytes");
    return buffer.untyped_data();
  }

  // Returns null for an empty array, which the call leaves out.
  float* Floats(Use use, const char* name, const Shape& shape) {
    if (shape.back() == 0) return nullptr;
    return static_cast<float*>(Next(use, name, DataType::F32, shape));
  }

  Call& call_;
  const Sizes sizes_ = SizesOf(call_);
  const Problem problem_ = ReadProblem(call_, sizes_.members, sizes_.batch);
  const Layer layer_ = problem_.ToLayer();
  const int64_t m_ = problem_.members, b_ = problem_.batch, d_ = problem_.directions,
                h_ = problem_.hidden;
  size_t operands_taken_ = 0, results_taken_ = 0;
  Arguments arguments_{};
};

}  // namespace

// From `(*inputs or a clock, *weights, flags, scalars, constants, biases, *states)` to `(*outputs,
// *residuals, *states, mail)`. Only training has residuals: `(*sums, totals, *old states)`.
void Forward(Call& call) {
  Pass pass(call, /*is_backward=*/false);
  pass.TakeList(Use::kOperand, kInputs, "an input");
  pass.TakeFixed();
  pass.TakeBiases();
  pass.TakeList(Use::kResult, kOutputs, "an output");
  pass.TakeResiduals(Use::kResult);
  pass.Run();
}

// From `(*doutputs or a clock, *weights, flags, scalars, constants, *residuals, *dstates)` to
// `(*dinputs, *the matmuls' own gradients, dscalars, dbiases, dconstants, *dstates, mail)`.
void Backward(Call& call) {
  Pass pass(call, /*is_backward=*/true);
  pass.TakeList(Use::kOperand, kOutputs, "an output's gradient");
  pass.TakeFixed();
  pass.TakeResiduals(Use::kOperand);
  pass.TakeList(Use::kResult, kInputs, "an input's gradient");
  pass.TakeList(Use::kResult, kMatmulGradients, "a matmul's gradient");
  pass.TakeList(Use::kResult, kScalarGradients, "dscalars");
  pass.TakeSummedGradients();
  pass.Run();
}

}  // namespace jax_cudnn::recurrence

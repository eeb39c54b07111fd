#include "handlers.h"

#include "recurrence/plan.h"

namespace jax_cudnn::recurrence {
namespace {

constexpr int kMailRow = 128;  // bytes

enum class Role { kOperand, kResult };

DataType TypeOf(const std::string& dtype) {
  return dtype == "float16" ? DataType::F16 : dtype == "bfloat16" ? DataType::BF16 : DataType::F32;
}

// Takes a pass's buffers in order, and checks each against the problem.
class Pass {
 public:
  // The first operand of both passes is a sequence, which gives the sizes that no attribute has.
  Pass(Call& call, bool is_backward)
      : call_(call),
        leading_(ShapeOf(call.Operand(0), "the first operand", 5)),
        problem(ReadProblem(call, leading_[0], leading_[2])) {
    call.describe = [problem = problem] { return problem.ToString(); };
    Require(problem.is_backward == is_backward, "is_backward doesn't match the handler");
    Require(states > 0 && states <= kMaxStates, "a cell has 1 to ", kMaxStates, " states");
    Require(outputs > 0 && outputs <= kMaxOutputs, "a cell has 1 to ", kMaxOutputs, " outputs");
    arguments.steps = Narrow(leading_[1] + 8, "the number of steps") - 8;  // the kernels look ahead
    arguments.batch = int(problem.batch);
  }

  void* Sequence(Role role, const char* name, int64_t planes = 1) {
    return planes == 0 ? nullptr : Next(role, name, dtype_, {m_, leading_[1], b_, d_, planes * h_});
  }

  void TakeFromInput() {
    arguments.from_input = Next(Role::kOperand, "from_input", TypeOf(problem.input_dtype),
                                {m_, leading_[1], b_, d_, input_gates * h_});
  }

  void TakeWeightsAndFlags() {
    for (int k = 0; const auto& [gates, operand_units, result_units] : problem.matmuls) {
      arguments.weights[k++] =
          Next(Role::kOperand, "weights", dtype_, {m_, d_, gates * result_units, operand_units});
    }
    if (problem.has_skips || problem.has_resets)
      arguments.flags = Next(Role::kOperand, "flags", DataType::U8, {m_, leading_[1], b_, d_});
  }

  void TakeOutputs(Role role) {
    for (int n = 0; n < outputs; ++n) arguments.outputs[n] = Sequence(role, "an output");
  }

  void TakeScalarsAndConstants() {
    arguments.scalars = Floats(Role::kOperand, "scalars", {m_, leading_[1], b_, d_, scalars});
    arguments.constants = Constants(Role::kOperand);
  }

  float* Constants(Role role) {
    return Floats(role, "constants", {m_, d_, b_, call_.Attribute<int64_t>("constants") * h_});
  }

  void TakeResidualSums(Role role, int64_t planes) {
    arguments.residuals.sums = Sequence(role, "sums", planes);
    arguments.residuals.totals =
        Floats(role, "totals", {m_, leading_[1], b_, d_, call_.Attribute<int64_t>("totals")});
  }

  void TakeOldStates(Role role) {
    const int64_t saved = call_.Attribute<int64_t>("kept_states");  // a bit for each
    for (int n = 0; n < states; ++n)
      arguments.residuals.old_states[n] = Sequence(role, "an old state", saved >> n & 1);
  }

  void TakeBiases() {
    arguments.biases = problem.is_backward
                           ? Floats(Role::kResult, "dbiases", {m_, d_, b_, own_sums * h_})
                           : Floats(Role::kOperand, "biases", {m_, d_, own_sums * h_});
  }

  void TakeStates() {
    for (int n = 0; n < states; ++n) {
      arguments.first_states[n] = Floats(Role::kOperand, "a state", {m_, d_, b_, h_});
      arguments.last_states[n] = Floats(Role::kResult, "a state", {m_, d_, b_, h_});
    }
  }

  // Takes the last result, which is the mail, and runs the pass.
  void Run() {
    const int64_t mail_bytes = ShapeOf(call_.Result(results_taken_), "mail", 2)[0] * kMailRow;
    void* mail = Next(Role::kResult, "mail", DataType::U32, {mail_bytes / kMailRow, kMailRow / 4});
    call_.RequireOperands(operands_taken_), call_.RequireResults(results_taken_);
    // While executing, XLA may be recording the stream, which then can't be waited for.
    const Plan plan = Plan::For(problem, call_.is_initializing ? call_.stream : nullptr);
    Require(mail_bytes >= plan.team_mail_bytes(), "mail needs ", plan.team_mail_bytes(), " bytes");
    if (!call_.is_initializing)
      plan.Launch(arguments, {static_cast<char*>(mail), size_t(mail_bytes)}, call_.stream);
  }

 private:
  void* Next(Role role, const char* name, DataType dtype, const Shape& shape) {
    const Buffer buffer =
        role == Role::kOperand ? call_.Operand(operands_taken_++) : call_.Result(results_taken_++);
    RequireType(buffer, name, dtype, shape);
    const size_t alignment =
        dtype == DataType::U8 ? 1 : kUnitAlignment * xla::ffi::ByteWidth(dtype);
    Require(call_.is_initializing ||
                reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment == 0,
            name, " must be aligned to ", alignment, " bytes");
    return buffer.untyped_data();
  }

  // Returns null for an empty array, which the call leaves out.
  float* Floats(Role role, const char* name, const Shape& shape) {
    if (shape.back() == 0) return nullptr;
    return static_cast<float*>(Next(role, name, DataType::F32, shape));
  }

  Call& call_;
  const Shape leading_;
  size_t operands_taken_ = 0, results_taken_ = 0;

 public:
  const Problem problem;
  const int64_t states = call_.Attribute<int64_t>("states"),
                sums = call_.Attribute<int64_t>("sums"),
                own_sums = problem.ToLayer().HasStages() ? sums : 0,  // or they are its inputs
      outputs = call_.Attribute<int64_t>("outputs"), scalars = call_.Attribute<int64_t>("scalars"),
                input_gates = call_.Attribute<int64_t>("input_gates");
  Arguments arguments{};

 private:
  const int64_t m_ = problem.members, b_ = problem.batch, d_ = problem.directions,
                h_ = problem.hidden;
  const DataType dtype_ = TypeOf(problem.dtype);
};

}  // namespace

// From `(from_input, *weights, flags, biases, *states, scalars, constants)` to `(*outputs, *states,
// *residuals, mail)`. Only training has residuals: `(sums, totals, *some old states)`.
void Forward(Call& call) {
  Pass pass(call, /*is_backward=*/false);
  pass.TakeFromInput();
  pass.TakeOutputs(Role::kResult);
  pass.TakeWeightsAndFlags();
  pass.TakeBiases();
  pass.TakeStates();
  pass.TakeScalarsAndConstants();
  if (pass.problem.is_training) {
    pass.TakeResidualSums(Role::kResult, pass.own_sums);
    pass.TakeOldStates(Role::kResult);
  }
  pass.Run();
}

// From `(*doutputs, *weights, flags, *dstates, scalars, constants, sums, totals, *the old states
// that the cell reads)` to `(dbiases, *dstates, dconstants, dfrom_input, *the matmuls' own
// gradients, dscalars, mail)`.
void Backward(Call& call) {
  Pass pass(call, /*is_backward=*/true);
  Arguments& arguments = pass.arguments;
  pass.TakeOutputs(Role::kOperand);
  pass.TakeWeightsAndFlags();
  pass.TakeBiases();
  pass.TakeStates();
  pass.TakeScalarsAndConstants();
  pass.TakeResidualSums(Role::kOperand, pass.sums);
  arguments.dconstants = pass.Constants(Role::kResult);
  pass.TakeOldStates(Role::kOperand);
  arguments.from_input = pass.Sequence(Role::kResult, "dfrom_input", pass.input_gates);
  const int64_t own_gradients = call.Attribute<int64_t>("own_gradients");  // a bit for each
  for (int k = 0; k < std::ssize(pass.problem.matmuls); ++k) {
    if (own_gradients >> k & 1) {
      arguments.from_matmul[k] =
          pass.Sequence(Role::kResult, "a product's gradient", pass.problem.matmuls[k][0]);
    }
  }
  arguments.dscalars =
      pass.Sequence(Role::kResult, "dscalars", pass.problem.finds_dscalars * pass.scalars);
  pass.Run();
}

}  // namespace jax_cudnn::recurrence

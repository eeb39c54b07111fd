#include "recurrence/buffers.h"

#include <utility>

namespace jax_cudnn::recurrence {
namespace {

DataType DataTypeOf(Type type) {
  return std::array{DataType::F32, DataType::F16, DataType::BF16}[int(type)];
}

// The shape of an array with a row for each step of each sequence.
struct Rows {
  int64_t members, steps, batch, inner_batch, directions;

  Shape Of(const Shape& row) const {
    Shape shape = inner_batch ? Shape{members, batch / inner_batch, steps, inner_batch, directions}
                              : Shape{members, steps, batch, directions};
    shape.insert(shape.end(), row.begin(), row.end());
    return shape;
  }
};

class Pass {
 public:
  Pass(Buffers& buffers, const PartOf<Call>& attributes, const Problem& problem, int64_t steps)
      : buffers_(buffers), attributes_(attributes), problem_(problem), t_(steps) {
    arguments_.steps = Narrow(steps + 8, "the number of steps") - 8;  // Kernels look ahead.
    arguments_.all_steps = arguments_.steps, arguments_.batch = int(b_);
    if (problem.feed_inputs > 0) {
      TakeFeed();
    } else if (layer_.lists[problem.is_backward ? kOutputs : kInputs].count == 0) {
      Next(Use::kOperand, "the clock", DataType::U8, {m_, t_});
    }
  }

  // From `(*inputs or a feed or a clock, *weights, flags, scalars, constants, biases, *states)` to
  // `(*outputs, *residuals, *states)`. Only training has residuals: `(*sums, totals, *old states)`.
  Arguments Forward() {
    TakeList(Use::kOperand, kInputs, "an input");
    TakeFixed();
    arguments_.biases = Floats(Use::kOperand, "biases", {m_, d_, Count("biases") * h_});
    TakeList(Use::kResult, kOutputs, "an output");
    TakeResiduals(Use::kResult);
    TakeStates();
    return arguments_;
  }

  // From `(*doutputs or a clock, *weights, flags, scalars, constants, *residuals, *dstates)` to
  // `(*dinputs, *the matmuls' own gradients, dscalars, dbiases, dconstants, *dstates)`.
  Arguments Backward() {
    TakeList(Use::kOperand, kOutputs, "an output's gradient");
    TakeFixed();
    TakeResiduals(Use::kOperand);
    TakeList(Use::kResult, kInputs, "an input's gradient");
    TakeList(Use::kResult, kMatmulGradients, "a matmul's gradient");
    TakeList(Use::kResult, kScalarGradients, "dscalars");
    arguments_.biases = Floats(Use::kResult, "dbiases", {m_, d_, b_, Count("biases") * h_});
    arguments_.dconstants =
        Floats(Use::kResult, "dconstants", {m_, d_, b_, Count("constants") * h_});
    TakeStates();
    return arguments_;
  }

 private:
  int64_t Count(const char* name) const { return attributes_.Attribute<int64_t>(name); }

  void TakeList(Use use, Role role, const char* name) {
    const Arrays& list = layer_.lists[role];
    for (int k = 0; k < list.count; ++k) {
      const auto& [type, planes, is_shared, is_present] = list.arrays[k];
      if (!is_present) continue;
      const Shape shape = is_shared ? Shape{m_, t_, 1, d_, planes * h_} : rows_.Of({planes * h_});
      arguments_.lists[role][k] = Next(use, name, DataTypeOf(type), shape);
    }
  }

  void TakeFeed() {
    const auto next = [&](const char* name, const Shape& shape) {
      return buffers_.Next(Use::kOperand, name, TypeOf(problem_.dtype), shape,
                           16 / layer_.feed.value_bytes);
    };
    const int64_t inputs = problem_.feed_inputs, gates = problem_.matmuls[0][0];
    arguments_.feed_rows =
        next("a feed's rows", Rows{m_, t_, b_, rows_.inner_batch, 1}.Of({inputs}));
    arguments_.feed_weights = next("a feed's weights", {m_, d_, gates * h_, inputs});
  }

  // Takes the operands that both passes read alike.
  void TakeFixed() {
    for (int k = 0; const auto& [gates, operand_units, result_units] : problem_.matmuls) {
      arguments_.weights[k++] = Next(Use::kOperand, "weights", TypeOf(problem_.dtype),
                                     {m_, d_, gates * result_units, operand_units});
    }
    if (problem_.has_skips || problem_.has_resets)
      arguments_.flags = Next(Use::kOperand, "flags", DataType::U8, rows_.Of({}));
    arguments_.scalars = Floats(Use::kOperand, "scalars", rows_.Of({Count("scalars")}));
    arguments_.constants =
        Floats(Use::kOperand, "constants", {m_, d_, b_, Count("constants") * h_});
  }

  void TakeResiduals(Use use) {
    TakeList(use, kSums, "sums");
    if (problem_.is_training)
      arguments_.totals = Floats(use, "totals", rows_.Of({Count("totals")}));
    TakeList(use, kOldStates, "an old state");
  }

  void TakeStates() {
    const int64_t states = Count("states");
    Require(states > 0 && states <= kMaxStates, "a cell has 1 to ", kMaxStates, " states");
    for (int n = 0; n < states; ++n) {
      arguments_.first_states[n] = Floats(Use::kOperand, "a state", {m_, d_, b_, h_});
      arguments_.last_states[n] = Floats(Use::kResult, "a state", {m_, d_, b_, h_});
    }
  }

  void* Next(Use use, const char* name, DataType dtype, const Shape& shape) {
    return buffers_.Next(use, name, dtype, shape, dtype == DataType::U8 ? 1 : kUnitAlignment);
  }

  // Returns null for an empty array, which the call leaves out.
  float* Floats(Use use, const char* name, const Shape& shape) {
    if (shape.back() == 0) return nullptr;
    return static_cast<float*>(Next(use, name, DataType::F32, shape));
  }

  Buffers& buffers_;
  const PartOf<Call>& attributes_;
  const Problem& problem_;
  const Layer layer_ = problem_.ToLayer();
  const int64_t t_, m_ = problem_.members, b_ = problem_.batch, d_ = problem_.directions,
                    h_ = problem_.hidden;
  const Rows rows_ = {m_, t_, b_, problem_.inner_batch, d_};
  Arguments arguments_{};
};

}  // namespace

DataType TypeOf(const std::string& dtype) {
  return dtype == "float16" ? DataType::F16 : dtype == "bfloat16" ? DataType::BF16 : DataType::F32;
}

void* Buffers::Next(Use use, const char* name, DataType dtype, const Shape& shape, int alignment) {
  const Buffer buffer = use == Use::kResult ? call_.Result(results_taken_++)
                        : handed_on_        ? *std::exchange(handed_on_, std::nullopt)
                                            : call_.Operand(operands_taken_++);
  RequireType(buffer, name, dtype, shape);
  const size_t bytes = alignment * xla::ffi::ByteWidth(dtype);
  Require(call_.is_initializing || reinterpret_cast<uintptr_t>(buffer.untyped_data()) % bytes == 0,
          name, " must be aligned to ", bytes, " bytes");
  return buffer.untyped_data();
}

void Buffers::StartPart() {
  if (results_taken_ > 0) handed_on_ = call_.Result(first_result_);
  first_result_ = results_taken_;
}

Arguments TakePass(Buffers& buffers, const PartOf<Call>& attributes, const Problem& problem,
                   int64_t steps) {
  Pass pass(buffers, attributes, problem, steps);
  return problem.is_backward ? pass.Backward() : pass.Forward();
}

// From `(operands, matrix, biases, mask)` to `(results,)`.
BridgeArguments TakeBridge(Buffers& buffers, const PartOf<Call>& attributes,
                           const BridgeProblem& problem, int64_t steps, int64_t batch) {
  const auto& [depth, columns, mask, inner_batch, fits_kernel, has_biases, descends, dtype,
               result] = problem;
  Require(inner_batch == 0 || batch % inner_batch == 0, "inner_batch must divide the batch");
  const Rows rows = {1, steps, batch, inner_batch, 1};
  const auto next = [&](Use use, const char* name, DataType type, const Shape& shape) {
    return buffers.Next(use, name, type, shape, 16 / xla::ffi::ByteWidth(type));
  };
  BridgeArguments arguments{};
  arguments.steps = int(steps), arguments.batch = int(batch);
  arguments.operands = next(Use::kOperand, "operands", TypeOf(dtype), rows.Of({depth}));
  arguments.matrix = next(Use::kOperand, "a matrix", TypeOf(dtype), {1, 1, columns, depth});
  if (has_biases) {
    arguments.biases =
        static_cast<float*>(next(Use::kOperand, "biases", DataType::F32, {1, 1, columns}));
  }
  if (Mask(mask) != Mask::kNone) {
    const Shape shape = rows.Of({Mask(mask) == Mask::kOperands ? depth : columns});
    arguments.mask =
        static_cast<unsigned char*>(next(Use::kOperand, "a mask", DataType::PRED, shape));
    arguments.factor = attributes.Attribute<float>("factor");
  }
  arguments.results = next(Use::kResult, "results", TypeOf(result), rows.Of({columns}));
  return arguments;
}

}  // namespace jax_cudnn::recurrence

// Takes a call's buffers in order, and checks each against its problem.
#pragma once

#include <optional>

#include "common/call.h"
#include "recurrence/chain/problem.h"

namespace jax_cudnn::recurrence {

enum class Use { kOperand, kResult };

DataType TypeOf(const std::string& dtype);

class Buffers {
 public:
  explicit Buffers(const Call& call) : call_(call) {}

  // Its address must be a multiple of `alignment` values.
  void* Next(Use use, const char* name, DataType dtype, const Shape& shape, int alignment);

  Shape NextResultShape(const char* name, size_t rank) const {
    return ShapeOf(call_.Result(results_taken_), name, rank);
  }

  // Starts a chain's next part, whose first operand is the first result of the one before.
  void StartPart();

  void RequireNoMore() const {
    call_.RequireOperands(operands_taken_), call_.RequireResults(results_taken_);
  }

 private:
  const Call& call_;
  size_t operands_taken_ = 0, results_taken_ = 0, first_result_ = 0;
  std::optional<Buffer> handed_on_;
};

// Takes all of a pass's buffers but its mail.
Arguments TakePass(Buffers& buffers, const PartOf<Call>& attributes, const Problem& problem,
                   int64_t steps);

BridgeArguments TakeBridge(Buffers& buffers, const PartOf<Call>& attributes,
                           const BridgeProblem& problem, int64_t steps, int64_t batch);

}  // namespace jax_cudnn::recurrence

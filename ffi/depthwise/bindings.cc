// Lets Python compile a pass ahead of its first call.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "depthwise/problem.h"

namespace jax_cudnn::depthwise {
namespace {

// Returns `field(source)` for each kernel of a pass, in the order of their launches.
template <auto field>
std::vector<std::string> OfKernels(nanobind::dict attributes) {
  const Problem problem = ReadProblem(Attributes{attributes});
  std::vector<std::string> values = {std::invoke(field, problem.Source())};
  if (problem.form.finds_dw) values.push_back(std::invoke(field, problem.SourceOfTotal()));
  return values;
}

}  // namespace

void Expose(nanobind::module_ module) {
  module.def("sources", OfKernels<&jit::Source::Text>);
  module.def("kernel_names", OfKernels<&jit::Source::name>);
}

}  // namespace jax_cudnn::depthwise

// The parts of the Python module that other folders fill.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

namespace jax_cudnn {

// A call's attributes, as Python holds them.
struct Attributes {
  nanobind::dict values;

  template <typename T>
  T Attribute(const char* name) const {
    return nanobind::cast<T>(values[name]);
  }

  std::vector<int64_t> Integers(const char* name) const {
    return Attribute<std::vector<int64_t>>(name);
  }
};

namespace conv {
void Expose(nanobind::module_ module);
}

namespace depthwise {
void Expose(nanobind::module_ module);
}

namespace recurrence {
void Expose(nanobind::module_ module);
}

namespace jit {
void Expose(nanobind::module_ module);
}

}  // namespace jax_cudnn

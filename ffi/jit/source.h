// The source of one kernel, together with the name by which it is loaded and shows in a profile.
#pragma once

#include <string>

namespace jax_cudnn::jit {

struct Source {
  std::string name;  // It becomes code, so it must never hold text from the user.
  std::string code;  // It defines `extern "C" __global__ void JC_KERNEL_NAME(...)`.

  // The text to compile. The definition takes its name from here, so it always matches the lookup.
  std::string Text() const { return "#define JC_KERNEL_NAME " + name + "\n" + code; }
};

}  // namespace jax_cudnn::jit

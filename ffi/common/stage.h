#pragma once

namespace jax_cudnn {

// In every run of a program, XLA first initializes all its calls and then executes them, on one
// thread. GPUs that share a collective meet in between. So whatever allocates, frees, loads code or
// waits belongs to the first stage: in the second it could deadlock with another GPU's collective.
enum class Stage { kInitialize, kExecute };

// The stage of this thread's last call on cuDNN. A run begins when it returns to `kInitialize`.
inline thread_local Stage last_stage = Stage::kExecute;

}  // namespace jax_cudnn

// Follows a pass's source.

extern "C" void Launch(const Arguments* arguments, unsigned blocks, int shared_bytes) {
  constexpr int kStackBytes = 1 << 16;
  static const Arguments* given;
  static int finished;
  given = arguments;
  shared_memory = static_cast<char*>(aligned_alloc(16, shared_bytes ? shared_bytes : 16));
  char* stacks = static_cast<char*>(malloc(kForm.threads * kStackBytes));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared_memory, 0xff, shared_bytes);
    for (ucontext_t& fiber : fibers) {
      getcontext(&fiber);
      fiber.uc_stack = {stacks + (&fiber - fibers) * kStackBytes, 0, kStackBytes};
      fiber.uc_link = &scheduler;
      makecontext(&fiber, [] { JC_KERNEL_NAME(*given), ++finished; }, 0);
    }
    for (finished = 0; finished == 0;) {
      for (threadIdx.x = 0; threadIdx.x < kForm.threads; ++threadIdx.x)
        swapcontext(&scheduler, fibers + threadIdx.x);
    }
    if (finished != kForm.threads) abort();  // They didn't all meet the same barriers.
  }
  free(stacks), free(shared_memory);
}

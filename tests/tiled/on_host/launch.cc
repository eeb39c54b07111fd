// Follows a pass's source.

extern "C" void Launch(const Arguments* arguments, unsigned blocks, int shared_bytes) {
  constexpr int kStackBytes = 1 << 16;
  static const Arguments* given;
  static bool has_finished[kThreads];
  given = arguments;
  shared_memory = static_cast<char*>(aligned_alloc(16, shared_bytes ? shared_bytes : 16));
  char* stacks = static_cast<char*>(malloc(kThreads * kStackBytes));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared_memory, 0xff, shared_bytes);
    for (ucontext_t& fiber : fibers) {
      getcontext(&fiber);
      fiber.uc_stack = {stacks + (&fiber - fibers) * kStackBytes, 0, kStackBytes};
      fiber.uc_link = &scheduler;
      makecontext(&fiber, [] { JC_KERNEL_NAME(*given), has_finished[threadIdx.x] = true; }, 0);
    }
    memset(has_finished, 0, kThreads);
    for (int round = 0; memchr(has_finished, 0, kThreads); ++round) {
      if (round == 10'000'000) abort();  // They didn't all meet the same barriers.
      for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x)
        if (!has_finished[threadIdx.x]) swapcontext(&scheduler, fibers + threadIdx.x);
    }
  }
  free(stacks), free(shared_memory);
}

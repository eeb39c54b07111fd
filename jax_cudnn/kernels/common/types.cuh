// NVRTC has no standard library. These few types keep the kernels free of all other headers.
#pragma once

using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using int64_t = long long;

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <typename A, typename B>
constexpr bool kIsSame = false;
template <typename A>
constexpr bool kIsSame<A, A> = true;

template <bool kCondition, typename A, typename B>
struct Choice {
  using Type = A;
};
template <typename A, typename B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kCondition, typename A, typename B>
using Conditional = Choice<kCondition, A, B>::Type;

// Calls `function.operator()<n>()` for each n from `kFirst` up to `kEnd`.
template <int kFirst, int kEnd, typename Function>
void ForEach(Function function) {
  if constexpr (kFirst < kEnd) {
    function.template operator()<kFirst>();
    ForEach<kFirst + 1, kEnd>(function);
  }
}

template <int kCount>
void Copy(const float* from, float* to) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) to[n] = from[n];
}

// A tuple with a `T<n>` for each n below `kCount`, all built from the same arguments.
template <template <int> class T, int kCount>
struct Series : Series<T, kCount - 1> {
  template <typename... Given>
  explicit Series(Given&... given) : Series<T, kCount - 1>(given...), last(given...) {}

  template <int n>
  T<n>& Get() {
    return Series<T, n + 1>::last;
  }
  template <int n>
  const T<n>& Get() const {
    return Series<T, n + 1>::last;
  }

  T<kCount - 1> last;
};
template <template <int> class T>
struct Series<T, 0> {
  template <typename... Given>
  explicit Series(Given&...) {}

  template <int n>
  T<n>& Get() = delete;
};

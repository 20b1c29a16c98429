// The maths is written once, over a type V: a plain float on CUDA, and also a SIMD pack on the CPU.
// It branches with `?:` on values, which is a blend for packs, so the side not chosen may safely hold NaN.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define GRADGUARD_INLINE __host__ __device__ __forceinline__
#define GRADGUARD_UNROLL _Pragma("unroll")
#else
#define GRADGUARD_INLINE inline __attribute__((always_inline))
#define GRADGUARD_UNROLL _Pragma("GCC unroll 16")
#endif

namespace gradguard {

template <typename V, typename = void>
struct LaneOf {
  using type = V;
};
template <typename V>
struct LaneOf<V, std::void_t<decltype(std::declval<V>()[0])>> {
  using type = std::decay_t<decltype(std::declval<V>()[0])>;
};
template <typename V>
using Lane = typename LaneOf<V>::type;

template <typename V>
GRADGUARD_INLINE V splat(Lane<V> value) {
  return value - V{};
}

GRADGUARD_INLINE float root(float x) { return ::sqrtf(x); }
GRADGUARD_INLINE double root(double x) { return ::sqrt(x); }
GRADGUARD_INLINE float magnitude(float x) { return ::fabsf(x); }
GRADGUARD_INLINE double magnitude(double x) { return ::fabs(x); }
GRADGUARD_INLINE float round_down(float x) { return ::floorf(x); }
GRADGUARD_INLINE double round_down(double x) { return ::floor(x); }
GRADGUARD_INLINE float round_to_even(float x) { return ::rintf(x); }
GRADGUARD_INLINE double round_to_even(double x) { return ::rint(x); }
GRADGUARD_INLINE void sine_cosine(float x, float& sine, float& cosine) { sine = ::sinf(x), cosine = ::cosf(x); }
GRADGUARD_INLINE void sine_cosine(double x, double& sine, double& cosine) { sine = ::sin(x), cosine = ::cos(x); }
// The angle of (x, y), neither of which is negative.
GRADGUARD_INLINE float quadrant_angle(float y, float x) { return ::atan2f(y, x); }
GRADGUARD_INLINE double quadrant_angle(double y, double x) { return ::atan2(y, x); }

// Fused where the hardware can. The CPU build fuses nothing unasked, so that all passes round alike.
template <typename V>
GRADGUARD_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// Several threads may add to one address on CUDA. The CPU kernels give each address to one thread.
template <typename T>
GRADGUARD_INLINE void accumulate(T* address, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(address, value);
#else
  *address += value;
#endif
}

}  // namespace gradguard

#ifndef __CUDACC__
#include "cpu/packs.h"
#endif

namespace gradguard {

// Coefficients run from the constant term up.
template <typename V, typename... Rest>
GRADGUARD_INLINE V polynomial(V x, double first, Rest... rest) {
  const V constant = splat<V>(Lane<V>(first));
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return multiply_add(polynomial(x, rest...), x, constant);
  }
}

// NaN becomes `low`.
template <typename V>
GRADGUARD_INLINE V clamped(V x, Lane<V> low, Lane<V> high) {
  x = x > low ? x : splat<V>(low);
  return x < high ? x : splat<V>(high);
}

template <int N, typename V>
GRADGUARD_INLINE V dot(const V* a, const V* b) {
  V sum = a[0] * b[0];
  GRADGUARD_UNROLL
  for (int i = 1; i < N; ++i) sum = multiply_add(a[i], b[i], sum);
  return sum;
}

}  // namespace gradguard

#ifndef __CUDACC__
#include "cpu/trigonometry.h"
#endif

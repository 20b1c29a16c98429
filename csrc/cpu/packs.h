// SIMD packs, as GCC and Clang spell them, and their overloads of the functions in maths/lanes.h, which includes this.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace gradguard {

#ifdef __AVX2__
constexpr int kPackBytes = 32;
#else
constexpr int kPackBytes = 16;
#endif

template <typename T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <typename T, int N>
using Vector = typename VectorOf<T, N>::type;

template <typename T>
constexpr int kLanes = kPackBytes / sizeof(T);
template <typename T>
using Pack = Vector<T, kLanes<T>>;
// Four channels of one pixel.
template <typename T>
using Quad = Vector<T, 4>;

#define GRADGUARD_LANEWISE(name, T)                          \
  GRADGUARD_INLINE Pack<T> name(Pack<T> x) {                 \
    for (int i = 0; i < kLanes<T>; ++i) x[i] = name(x[i]);   \
    return x;                                                \
  }

#ifdef __AVX2__
constexpr int kToEven = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
GRADGUARD_INLINE Pack<float> root(Pack<float> x) { return _mm256_sqrt_ps(x); }
GRADGUARD_INLINE Pack<double> root(Pack<double> x) { return _mm256_sqrt_pd(x); }
GRADGUARD_INLINE Pack<float> magnitude(Pack<float> x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }
GRADGUARD_INLINE Pack<double> magnitude(Pack<double> x) { return _mm256_andnot_pd(_mm256_set1_pd(-0.0), x); }
GRADGUARD_INLINE Pack<float> round_down(Pack<float> x) { return _mm256_floor_ps(x); }
GRADGUARD_INLINE Pack<double> round_down(Pack<double> x) { return _mm256_floor_pd(x); }
GRADGUARD_INLINE Pack<float> round_to_even(Pack<float> x) { return _mm256_round_ps(x, kToEven); }
GRADGUARD_INLINE Pack<double> round_to_even(Pack<double> x) { return _mm256_round_pd(x, kToEven); }
GRADGUARD_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
GRADGUARD_INLINE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
GRADGUARD_INLINE Quad<float> multiply_add(Quad<float> a, Quad<float> b, Quad<float> c) { return _mm_fmadd_ps(a, b, c); }
GRADGUARD_INLINE Pack<float> multiply_add(Pack<float> a, Pack<float> b, Pack<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
GRADGUARD_INLINE Pack<double> multiply_add(Pack<double> a, Pack<double> b, Pack<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
#else
GRADGUARD_LANEWISE(root, float)
GRADGUARD_LANEWISE(root, double)
GRADGUARD_LANEWISE(magnitude, float)
GRADGUARD_LANEWISE(magnitude, double)
GRADGUARD_LANEWISE(round_down, float)
GRADGUARD_LANEWISE(round_down, double)
GRADGUARD_LANEWISE(round_to_even, float)
GRADGUARD_LANEWISE(round_to_even, double)
#endif

#undef GRADGUARD_LANEWISE

template <typename Mask>
GRADGUARD_INLINE bool any_lane(Mask mask) {
  const auto words = reinterpret_cast<Pack<std::uint64_t>>(mask);
  std::uint64_t found = 0;
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) found |= words[i];
  return found != 0;
}

}  // namespace gradguard

// Sine, cosine and arctangent of packs, for maths/lanes.h, which includes this. Doubles go to libm lane by lane.
#pragma once

namespace gradguard {

template <typename V>
inline void sine_cosine_by_lane(const V& x, V& sines, V& cosines) {
  for (int i = 0; i < kLanes<Lane<V>>; ++i) {
    Lane<V> sine, cosine;
    sine_cosine(x[i], sine, cosine);
    sines[i] = sine, cosines[i] = cosine;
  }
}

GRADGUARD_INLINE void sine_cosine(Pack<double> x, Pack<double>& sine, Pack<double>& cosine) {
  sine_cosine_by_lane(x, sine, cosine);
}

GRADGUARD_INLINE void sine_cosine(Pack<float> x, Pack<float>& sine, Pack<float>& cosine) {
  using V = Pack<float>;
  if (__builtin_expect(any_lane(!(magnitude(x) < 4096.0f)), 0)) return sine_cosine_by_lane(x, sine, cosine);
  // A quarter turn in three parts, the first two so short that their products with `quarters` are exact.
  const V quarters = round_to_even(x * 0.63661977236758134f);
  V rest = multiply_add(quarters, splat<V>(-1.5703125f), x);
  rest = multiply_add(quarters, splat<V>(-4.837512969970703125e-4f), rest);
  rest = multiply_add(quarters, splat<V>(-7.549789954891882e-8f), rest);
  const V square = rest * rest;
  const V odd = multiply_add(rest * square, polynomial(square, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880), rest);
  const V even = polynomial(square, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
  const auto quadrant = __builtin_convertvector(quarters, Pack<std::int32_t>);
  const auto swapped = (quadrant & 1) != 0;
  sine = swapped ? even : odd;
  cosine = swapped ? odd : even;
  sine = (quadrant & 2) != 0 ? -sine : sine;
  cosine = ((quadrant + 1) & 2) != 0 ? -cosine : cosine;
}

GRADGUARD_INLINE Pack<double> quadrant_angle(Pack<double> y, Pack<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) y[i] = quadrant_angle(y[i], x[i]);
  return y;
}

GRADGUARD_INLINE Pack<float> quadrant_angle(Pack<float> y, Pack<float> x) {
  using V = Pack<float>;
  // Measured from the nearest of 0, 45 and 90 degrees, the tangent is at most tan(22.5 degrees).
  constexpr float kLimit = 0.41421356f;
  const auto flat = y < kLimit * x, steep = x < kLimit * y;
  const V base = flat ? V{} : steep ? splat<V>(1.57079632679f) : splat<V>(0.78539816340f);
  const V tangent = (flat ? y : steep ? -x : y - x) / (flat ? x : steep ? y : y + x);
  const V square = tangent * tangent;
  const V tail = polynomial(square, -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13, -1. / 15, 1. / 17);
  return base + multiply_add(tangent * square, tail, tangent);
}

}  // namespace gradguard

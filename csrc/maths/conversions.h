// Each conversion maps a row of kIn values to a row of kOut. Quaternions are (w, x, y, z); matrices are row-major.
// `backward` recomputes what it needs from the input, which is cheaper than reading it from memory.
#pragma once

#include <stdexcept>

#include "kernels.h"
#include "maths/lanes.h"

namespace gradguard {

struct AxisAngleToQuaternion {
  static constexpr int kIn = 3, kOut = 4;

  // q = (cosine, ratio * v), where ratio = sin(|v| / 2) / |v|, and d ratio / dv = slope * v.
  template <typename V>
  struct Terms {
    V cosine, ratio, slope;

    GRADGUARD_INLINE explicit Terms(const V* v) {
      using T = Lane<V>;
      const V square = dot<3>(v, v), angle = root(square), inverse = T(1) / angle;
      V sine;
      sine_cosine(angle * T(0.5), sine, cosine);
      // Near zero the quotients cancel, and their series are exact to double precision.
      const auto small = square < T(0.25);
      const V x = square * T(-0.25);
      const V ratio_series = polynomial(x, 1. / 2, 1. / 12, 1. / 240, 1. / 10080, 1. / 725760, 1. / 79833600);
      const V slope_series = polynomial(x, -1. / 24, -1. / 240, -1. / 6720, -1. / 362880, -1. / 31933440,
                                        -1. / 4151347200);
      ratio = small ? ratio_series : sine * inverse;
      slope = small ? slope_series : (cosine * T(0.5) - ratio) * inverse * inverse;
    }
  };

  template <typename V>
  GRADGUARD_INLINE static void quaternion_of(const Terms<V>& terms, const V* v, V* q) {
    q[0] = terms.cosine;
    for (int i = 0; i < 3; ++i) q[i + 1] = terms.ratio * v[i];
  }

  template <typename V>
  GRADGUARD_INLINE static void gradient_of(const Terms<V>& terms, const V* v, const V* dq, V* dv) {
    const V radial = terms.slope * dot<3>(dq + 1, v) - Lane<V>(0.5) * terms.ratio * dq[0];
    for (int i = 0; i < 3; ++i) dv[i] = multiply_add(terms.ratio, dq[i + 1], radial * v[i]);
  }

  template <typename V>
  GRADGUARD_INLINE void forward(const V* v, V* q) const {
    quaternion_of(Terms<V>(v), v, q);
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* v, const V* dq, V* dv) const {
    gradient_of(Terms<V>(v), v, dq, dv);
  }
};

template <typename V>
GRADGUARD_INLINE void matrix_of_unit(const V* q, V* m) {
  using T = Lane<V>;
  const V w = q[0], x = q[1], y = q[2], z = q[3], x2 = x + x, y2 = y + y, z2 = z + z;
  m[0] = T(1) - (y2 * y + z2 * z), m[1] = x2 * y - z2 * w, m[2] = x2 * z + y2 * w;
  m[3] = x2 * y + z2 * w, m[4] = T(1) - (x2 * x + z2 * z), m[5] = y2 * z - x2 * w;
  m[6] = x2 * z - y2 * w, m[7] = y2 * z + x2 * w, m[8] = T(1) - (x2 * x + y2 * y);
}

template <typename V>
GRADGUARD_INLINE void matrix_of_unit_backward(const V* q, const V* dm, V* dq) {
  using T = Lane<V>;
  const V wx = dm[7] - dm[5], wy = dm[2] - dm[6], wz = dm[3] - dm[1];
  const V xy = dm[1] + dm[3], xz = dm[2] + dm[6], yz = dm[5] + dm[7];
  const V rows[4][4] = {{V{}, wx, wy, wz},
                        {wx, T(-2) * (dm[4] + dm[8]), xy, xz},
                        {wy, xy, T(-2) * (dm[0] + dm[8]), yz},
                        {wz, xz, yz, T(-2) * (dm[0] + dm[4])}};
  GRADGUARD_UNROLL
  for (int i = 0; i < 4; ++i) dq[i] = T(2) * dot<4>(rows[i], q);
}

struct AxisAngleToMatrix {
  static constexpr int kIn = 3, kOut = 9;

  template <typename V>
  GRADGUARD_INLINE void forward(const V* v, V* m) const {
    V q[4];
    AxisAngleToQuaternion{}.forward(v, q);
    matrix_of_unit(q, m);
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* v, const V* dm, V* dv) const {
    const AxisAngleToQuaternion::Terms<V> terms(v);
    V q[4], dq[4];
    AxisAngleToQuaternion::quaternion_of(terms, v, q);
    matrix_of_unit_backward(q, dm, dq);
    AxisAngleToQuaternion::gradient_of(terms, v, dq, dv);
  }
};

// Writes q / |q| and returns 1 / |q|. A quaternion too small to invert counts as the identity, and returns zero.
template <typename V>
GRADGUARD_INLINE V normalise(const V* q, V* unit) {
  using T = Lane<V>;
  constexpr T kSmallestNormal = sizeof(T) == 4 ? T(0x1p-126) : T(0x1p-1022);
  // Scaled first, so that the squares neither overflow nor underflow.
  const V size = (magnitude(q[0]) + magnitude(q[1])) + (magnitude(q[2]) + magnitude(q[3]));
  const auto vanishes = size < kSmallestNormal;
  const V coarse = vanishes ? V{} : T(1) / size;
  for (int i = 0; i < 4; ++i) unit[i] = q[i] * coarse;
  unit[0] = vanishes ? splat<V>(1) : unit[0];
  const V fine = T(1) / root(dot<4>(unit, unit));
  for (int i = 0; i < 4; ++i) unit[i] *= fine;
  return coarse * fine;
}

struct QuaternionToMatrix {
  static constexpr int kIn = 4, kOut = 9;

  template <typename V>
  GRADGUARD_INLINE void forward(const V* q, V* m) const {
    V unit[4];
    normalise(q, unit);
    matrix_of_unit(unit, m);
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* q, const V* dm, V* dq) const {
    V unit[4], dunit[4];
    const V inverse_norm = normalise(q, unit);
    matrix_of_unit_backward(unit, dm, dunit);
    const V radial = dot<4>(unit, dunit);
    for (int i = 0; i < 4; ++i) dq[i] = (dunit[i] - radial * unit[i]) * inverse_norm;
  }
};

struct QuaternionToAxisAngle {
  static constexpr int kIn = 4, kOut = 3;

  // With unit = (w, u) and w >= 0, the result is ratio * u, where ratio = 2 atan2(|u|, w) / |u|,
  // d ratio / du = slope * u, and d ratio / dw = -2.
  template <typename V>
  struct Terms {
    V unit[4], scale, ratio, slope;

    GRADGUARD_INLINE explicit Terms(const V* q) {
      using T = Lane<V>;
      const V sign = q[0] < T(0) ? splat<V>(-1) : splat<V>(1);
      scale = normalise(q, unit) * sign;
      for (int i = 0; i < 4; ++i) unit[i] *= sign;
      const V w = unit[0], square = dot<3>(unit + 1, unit + 1), sine = root(square);
      // Near zero the quotients cancel, and their series in the squared tangent are exact to double precision.
      const auto small = square < T(0.01);
      const V inverse = T(1) / (small ? w : sine), inverse_square = inverse * inverse;
      const V x = -square * inverse_square;
      const V ratio_series = polynomial(x, 1, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13, 1. / 15);
      const V slope_series = polynomial(x, 1. / 3, 2. / 5, 3. / 7, 4. / 9, 5. / 11, 6. / 13, 7. / 15, 8. / 17);
      const V angle = quadrant_angle(sine, w);
      ratio = T(2) * inverse * (small ? ratio_series : angle);
      slope = (small ? T(-4) * inverse * slope_series : T(2) * w - ratio) * inverse_square;
    }
  };

  template <typename V>
  GRADGUARD_INLINE void forward(const V* q, V* v) const {
    const Terms<V> terms(q);
    for (int i = 0; i < 3; ++i) v[i] = terms.ratio * terms.unit[i + 1];
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* q, const V* dv, V* dq) const {
    const Terms<V> terms(q);
    const V along = dot<3>(dv, terms.unit + 1), radial = terms.slope * along;
    dq[0] = Lane<V>(-2) * along * terms.scale;
    for (int i = 0; i < 3; ++i) dq[i + 1] = multiply_add(terms.ratio, dv[i], radial * terms.unit[i + 1]) * terms.scale;
  }
};

// Shepperd's method. The symmetric matrix 4 q q' is linear in m; one of its rows, divided by twice the root of its
// diagonal entry, is q. That entry is at least 1 for the row chosen, whatever m is.
struct MatrixToQuaternion {
  static constexpr int kIn = 9, kOut = 4;

  template <typename V>
  struct Row {
    decltype(V{} > V{}) is_w, is_x, is_y;

    GRADGUARD_INLINE explicit Row(const V* m)
        : is_w(m[0] + m[4] + m[8] > Lane<V>(0)), is_x((m[0] > m[4]) & (m[0] > m[8])), is_y(m[4] > m[8]) {}

    GRADGUARD_INLINE V pick(V w, V x, V y, V z) const { return is_w ? w : is_x ? x : is_y ? y : z; }
  };

  // Returns the factor that took the row to q.
  template <typename V>
  GRADGUARD_INLINE static V quaternion_of(const Row<V>& row, const V* m, V* q) {
    using T = Lane<V>;
    const V wx = m[7] - m[5], wy = m[2] - m[6], wz = m[3] - m[1], xy = m[1] + m[3], xz = m[2] + m[6], yz = m[5] + m[7];
    const V diagonal = T(1) + row.pick(m[0] + m[4] + m[8], m[0] - m[4] - m[8], m[4] - m[0] - m[8], m[8] - m[0] - m[4]);
    const V factor = T(0.5) / root(diagonal);
    q[0] = factor * row.pick(diagonal, wx, wy, wz);
    q[1] = factor * row.pick(wx, diagonal, xy, xz);
    q[2] = factor * row.pick(wy, xy, diagonal, yz);
    q[3] = factor * row.pick(wz, xz, yz, diagonal);
    return factor;
  }

  template <typename V>
  GRADGUARD_INLINE static void gradient_of(const Row<V>& row, V factor, const V* q, const V* dq, V* dm) {
    const V w = factor * dq[0], x = factor * dq[1], y = factor * dq[2], z = factor * dq[3], none{};
    const V diagonal = row.pick(w, x, y, z) - Lane<V>(2) * factor * factor * dot<4>(q, dq);
    const V wx = row.pick(x, w, none, none), wy = row.pick(y, none, w, none), wz = row.pick(z, none, none, w);
    const V xy = row.pick(none, y, x, none), xz = row.pick(none, z, none, x), yz = row.pick(none, none, z, y);
    dm[0] = row.pick(diagonal, diagonal, -diagonal, -diagonal), dm[1] = xy - wz, dm[2] = xz + wy;
    dm[3] = xy + wz, dm[4] = row.pick(diagonal, -diagonal, diagonal, -diagonal), dm[5] = yz - wx;
    dm[6] = xz - wy, dm[7] = yz + wx, dm[8] = row.pick(diagonal, -diagonal, -diagonal, diagonal);
  }

  template <typename V>
  GRADGUARD_INLINE void forward(const V* m, V* q) const {
    quaternion_of(Row<V>(m), m, q);
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* m, const V* dq, V* dm) const {
    const Row<V> row(m);
    V q[4];
    const V factor = quaternion_of(row, m, q);
    gradient_of(row, factor, q, dq, dm);
  }
};

struct MatrixToAxisAngle {
  static constexpr int kIn = 9, kOut = 3;

  template <typename V>
  GRADGUARD_INLINE void forward(const V* m, V* v) const {
    V q[4];
    MatrixToQuaternion{}.forward(m, q);
    QuaternionToAxisAngle{}.forward(q, v);
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* m, const V* dv, V* dm) const {
    const MatrixToQuaternion::Row<V> row(m);
    V q[4], dq[4];
    const V factor = MatrixToQuaternion::quaternion_of(row, m, q);
    QuaternionToAxisAngle{}.backward(q, dv, dq);
    MatrixToQuaternion::gradient_of(row, factor, q, dq, dm);
  }
};

// A point whose last coordinate is within eps of zero is left undivided.
template <typename T, int Width>
struct FromHomogeneous {
  static constexpr int kIn = Width, kOut = Width - 1;
  T eps;

  template <typename V>
  GRADGUARD_INLINE V scale_of(V last) const {
    return T(1) / (magnitude(last) > eps ? last : splat<V>(1));
  }

  template <typename V>
  GRADGUARD_INLINE void forward(const V* point, V* result) const {
    const V scale = scale_of(point[kOut]);
    for (int i = 0; i < kOut; ++i) result[i] = point[i] * scale;
  }

  template <typename V>
  GRADGUARD_INLINE void backward(const V* point, const V* dresult, V* dpoint) const {
    const V scale = scale_of(point[kOut]);
    for (int i = 0; i < kOut; ++i) dpoint[i] = dresult[i] * scale;
    dpoint[kOut] = magnitude(point[kOut]) > eps ? -dot<kOut>(dpoint, point) * scale : V{};
  }
};

template <typename T, typename Body>
void with_conversion(const ConversionCall<T>& call, Body body) {
  switch (call.conversion) {
    case Conversion::kAxisAngleToQuaternion: return body(AxisAngleToQuaternion{});
    case Conversion::kAxisAngleToMatrix: return body(AxisAngleToMatrix{});
    case Conversion::kQuaternionToAxisAngle: return body(QuaternionToAxisAngle{});
    case Conversion::kQuaternionToMatrix: return body(QuaternionToMatrix{});
    case Conversion::kMatrixToAxisAngle: return body(MatrixToAxisAngle{});
    case Conversion::kMatrixToQuaternion: return body(MatrixToQuaternion{});
    case Conversion::kFromHomogeneous:
      if (call.width == 3) return body(FromHomogeneous<T, 3>{call.eps});
      if (call.width == 4) return body(FromHomogeneous<T, 4>{call.eps});
  }
  throw std::invalid_argument("no kernel for this conversion");
}

}  // namespace gradguard

// grid_sample: from a coordinate to the pixels it reads, and from those to a value and its slopes.
#pragma once

#include <stdexcept>

#include "kernels.h"
#include "maths/lanes.h"

namespace gradguard {

// One axis of the input. The arithmetic follows torch's step for step, so that ties fall on the same side.
template <typename T>
struct Axis {
  T size, scale, shift, period;
  Padding padding;
  bool fused;  // torch's 2D kernel rounds a position once, and its 3D kernel twice

  GRADGUARD_INLINE Axis(const SamplingCall<T>& call, int axis)
      : size(T(call.sizes[axis])), padding(call.padding), fused(call.dims == 2) {
    const T span = call.align_corners ? size - 1 : size;
    scale = span / 2, shift = call.align_corners ? T(0) : T(-0.5), period = span > 0 ? 2 * span : T(1);
  }

  template <typename V>
  GRADGUARD_INLINE V unnormalised(V coordinate) const {
    const V from_edge = coordinate + T(1);
    return fused ? multiply_add(from_edge, splat<V>(scale), splat<V>(shift)) : from_edge * scale + shift;
  }

  // Mirrors a position into the image, negating `gain` if that reverses its direction.
  template <typename V>
  GRADGUARD_INLINE V reflected(V position, V& gain) const {
    const V offset = position - shift, distance = magnitude(offset);
    const V ahead = distance - round_down(distance / period) * period, behind = period - ahead;
    gain = (offset < T(0)) != (ahead > behind) ? -gain : gain;
    return (ahead > behind ? behind : ahead) + shift;
  }

  // Where the padding sends a position. `gain` becomes zero where it is held at an edge.
  template <typename V>
  GRADGUARD_INLINE V padded(V position, V& gain) const {
    if (padding == Padding::kZeros) return position;
    if (padding == Padding::kReflection) position = reflected(position, gain);
    gain = (position > T(0)) & (position < size - 1) ? gain : V{};
    return clamped(position, T(0), size - 1);
  }

  // The position in pixels, finite and small enough for an integer whatever the coordinate.
  // `gain` is its derivative.
  template <typename V>
  GRADGUARD_INLINE V position_of(V coordinate, V& gain) const {
    constexpr T kHuge = T(0x1p60), kFar = 1024;
    gain = coordinate - coordinate == T(0) ? splat<V>(scale) : V{};
    coordinate = coordinate == coordinate ? coordinate : splat<V>(-1);
    const auto far = magnitude(coordinate) > kFar;
    if (padding == Padding::kReflection) {
      // Reflections repeat every 4 units, and this remainder is exact. Infinity goes where all huge floats go: to 0.
      const V finite = clamped(coordinate, -kHuge, kHuge);
      coordinate = far ? finite - T(4) * round_down(finite * T(0.25)) : coordinate;
      return unnormalised(coordinate);
    }
    const V position = far ? coordinate * (size + 1) : unnormalised(coordinate);
    // Three pixels out, not even a cubic reaches the image.
    gain = (position > T(-3)) & (position < size + 2) ? gain : V{};
    return clamped(position, T(-3), size + 2);
  }
};

// The N pixels that a coordinate reads along one axis. An index may lie outside the image, where the value is zero.
template <typename V, int N>
struct Taps {
  using T = Lane<V>;
  V index[N], weight[N], slope[N], gain;

  GRADGUARD_INLINE Taps(V coordinate, const Axis<T>& axis) {
    V position = axis.position_of(coordinate, gain);
    if constexpr (N < 4) position = axis.padded(position, gain);
    const V first = round_down(position), t = position - first, s = T(1) - t;
    if constexpr (N == 1) {
      index[0] = round_to_even(position), weight[0] = splat<V>(1), slope[0] = gain = V{};
    } else if constexpr (N == 2) {
      index[0] = first, weight[0] = s, slope[0] = splat<V>(-1);
      index[1] = first + T(1), weight[1] = t, slope[1] = splat<V>(1);
    } else {
      // Keys's cubic with a = -0.75. Here the padding moves each tap, not the position.
      weight[0] = T(-0.75) * t * s * s, slope[0] = polynomial(t, -0.75, 3, -2.25);
      weight[1] = polynomial(t, 1, 0, -2.25, 1.25), slope[1] = polynomial(t, 0, -4.5, 3.75);
      weight[2] = polynomial(s, 1, 0, -2.25, 1.25), slope[2] = polynomial(s, 0, 4.5, -3.75);
      weight[3] = T(-0.75) * s * t * t, slope[3] = polynomial(s, 0.75, -3, 2.25);
      V unused{};
      for (int i = 0; i < 4; ++i) index[i] = axis.padded(first + T(i - 1), unused);
    }
  }

  GRADGUARD_INLINE auto reach(const Axis<T>& axis) const { return (index[N - 1] >= T(0)) & (index[0] < axis.size); }
};

// The taps of `Block` samples, as offsets into the image. Values are of type Q: one channel, or four.
// T and Offset may be packs, for several samples at once.
template <typename T, typename Offset, int Dims, int N, int Block>
struct Stencils {
  Offset offset[Dims][N][Block];
  T weight[Dims][N][Block], slope[Dims][N][Block], gain[Dims][Block];

  template <typename Q>
  GRADGUARD_INLINE static Q as(T factor) {
    return factor - Q{};
  }

  template <typename Q, int A = Dims - 1, typename Read>
  GRADGUARD_INLINE Q value(int i, const Read& read, Offset base = Offset()) const {
    if constexpr (A < 0) {
      return read(base);
    } else if constexpr (N == 1) {
      return value<Q, A - 1>(i, read, base + offset[A][0][i]);
    } else {
      Q sum = value<Q, A - 1>(i, read, base + offset[A][0][i]) * weight[A][0][i];
      GRADGUARD_UNROLL
      for (int n = 1; n < N; ++n) {
        sum = multiply_add(value<Q, A - 1>(i, read, base + offset[A][n][i]), as<Q>(weight[A][n][i]), sum);
      }
      return sum;
    }
  }

  // Writes the value's slope along each axis up to A, in pixels, and returns the value.
  template <typename Q, int A = Dims - 1, typename Read>
  GRADGUARD_INLINE Q slopes(int i, const Read& read, Q* along, Offset base = Offset()) const {
    if constexpr (A < 0) {
      return read(base);
    } else {
      Q values[N], inner[Dims], sum{};
      GRADGUARD_UNROLL
      for (int n = 0; n < N; ++n) {
        values[n] = slopes<Q, A - 1>(i, read, inner, base + offset[A][n][i]);
        const Q share = as<Q>(weight[A][n][i]);
        sum = n == 0 ? values[n] * share : multiply_add(values[n], share, sum);
        GRADGUARD_UNROLL
        for (int a = 0; a < A; ++a) along[a] = n == 0 ? inner[a] * share : multiply_add(inner[a], share, along[a]);
      }
      if constexpr (N == 2) {
        along[A] = values[1] - values[0];
      } else {
        along[A] = Q{};
        GRADGUARD_UNROLL
        for (int n = 0; n < N; ++n) along[A] = multiply_add(values[n], as<Q>(slope[A][n][i]), along[A]);
      }
      return sum;
    }
  }

  // The transpose of `value`: add(offset, share of the cotangent) for each tap.
  template <typename Q, int A = Dims - 1, typename Add>
  GRADGUARD_INLINE void spread(int i, Q cotangent, const Add& add, Offset base = Offset()) const {
    if constexpr (A < 0) {
      add(base, cotangent);
    } else {
      GRADGUARD_UNROLL
      for (int n = 0; n < N; ++n) spread<Q, A - 1>(i, cotangent * weight[A][n][i], add, base + offset[A][n][i]);
    }
  }
};

// One sample, through all channels of the input as it lies: a CUDA thread's work.
template <typename T, int Dims, int N>
class Sample {
 public:
  GRADGUARD_INLINE Sample(const SamplingCall<T>& call, Count image, Count sample) : image_(image), sample_(sample) {
    GRADGUARD_UNROLL
    for (int a = 0; a < Dims; ++a) {
      const Axis<T> axis(call, a);
      const Taps<T, N> taps(call.grid[(image * call.samples + sample) * Dims + a], axis);
      GRADGUARD_UNROLL
      for (int n = 0; n < N; ++n) {
        const auto index = static_cast<Count>(taps.index[n]);
        stencil_.offset[a][n][0] = index >= 0 && index < call.sizes[a] ? index * plane_ : kOutside;
        stencil_.weight[a][n][0] = taps.weight[n], stencil_.slope[a][n][0] = taps.slope[n];
      }
      stencil_.gain[a][0] = taps.gain;
      reaches_ &= taps.reach(axis);
      plane_ *= call.sizes[a];
    }
  }

  GRADGUARD_INLINE void forward(const SamplingCall<T>& call) const {
    for (Count plane = image_ * call.channels; plane < (image_ + 1) * call.channels; ++plane) {
      call.result[plane * call.samples + sample_] = stencil_.template value<T>(0, Read{call.input + plane * plane_});
    }
  }

  GRADGUARD_INLINE void backward(const SamplingCall<T>& call) const {
    T sums[Dims] = {};
    for (Count plane = image_ * call.channels; reaches_ && plane < (image_ + 1) * call.channels; ++plane) {
      const T cotangent = call.cotangent[plane * call.samples + sample_];
      if (call.input_gradient) stencil_.spread(0, cotangent, Add{call.input_gradient + plane * plane_});
      if (call.grid_gradient && N > 1) {
        T along[Dims];
        stencil_.slopes(0, Read{call.input + plane * plane_}, along);
        for (int a = 0; a < Dims; ++a) sums[a] = multiply_add(along[a], cotangent, sums[a]);
      }
    }
    if (!call.grid_gradient) return;
    for (int a = 0; a < Dims; ++a) {
      const T gain = stencil_.gain[a][0];
      call.grid_gradient[(image_ * call.samples + sample_) * Dims + a] = gain == 0 ? T(0) : gain * sums[a];
    }
  }

 private:
  // So negative that a sum of offsets with one of these in it is negative.
  static constexpr Count kOutside = -(Count{1} << 60);

  struct Read {
    const T* plane;
    GRADGUARD_INLINE T operator()(Count offset) const { return offset >= 0 ? plane[offset] : T(0); }
  };

  struct Add {
    T* plane;
    GRADGUARD_INLINE void operator()(Count offset, T share) const {
      if (offset >= 0) accumulate(plane + offset, share);
    }
  };

  Stencils<T, Count, Dims, N, 1> stencil_;
  Count image_, sample_, plane_ = 1;
  bool reaches_ = true;
};

template <int Dims, int N>
struct StencilShape {
  static constexpr int kDims = Dims, kTaps = N;
};

template <typename T, typename Body>
void with_stencil_shape(const SamplingCall<T>& call, Body body) {
  const bool flat = call.dims == 2;
  switch (call.interpolation) {
    case Interpolation::kNearest: return flat ? body(StencilShape<2, 1>{}) : body(StencilShape<3, 1>{});
    case Interpolation::kLinear: return flat ? body(StencilShape<2, 2>{}) : body(StencilShape<3, 2>{});
    case Interpolation::kCubic:
      if (flat) return body(StencilShape<2, 4>{});
  }
  throw std::invalid_argument("no kernel for this interpolation");
}

}  // namespace gradguard

// 2D grid_sample for when a copy of the image would not pay.
#pragma once

#include "cpu/parallel.h"
#include "cpu/transpose.h"
#include "maths/sampling.h"

namespace gradguard {

// So negative that a sum of offsets with one of these in it is negative.
constexpr std::int32_t kOutsidePlane = -(1 << 30);

template <typename T>
bool offsets_fit_packs(const SamplingCall<T>& call) {
  return std::max(call.sizes[0], call.sizes[1]) < 1 << 24 && call.sizes[0] * call.sizes[1] < -kOutsidePlane;
}

template <typename T>
using Offsets = Vector<std::int32_t, kLanes<T>>;

// Zero at negative offsets.
template <typename T>
GRADGUARD_INLINE Pack<T> gather(const T* plane, Offsets<T> offsets) {
  Pack<T> values{};
  for (int i = 0; i < kLanes<T>; ++i) values[i] = offsets[i] >= 0 ? plane[offsets[i]] : T(0);
  return values;
}

#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)  // the sanitizer cannot see into a gather instruction
GRADGUARD_INLINE Pack<float> gather(const float* plane, Offsets<float> offsets) {
  return _mm256_mask_i32gather_ps(__m256{}, plane, __m256i(offsets), __m256(offsets >= 0), sizeof(float));
}
#endif

// A pack of samples, through all channels of the input as it lies.
template <typename T, int N>
class SamplePack {
 public:
  // `left` counts the samples from this one to the end of the thread's run.
  GRADGUARD_INLINE SamplePack(const SamplingCall<T>& call, const Axis<T>* axes, Count image, Count sample, Count left)
      : call_(call), image_(image), sample_(sample), left_(left), plane_(call.sizes[0] * call.sizes[1]) {
    V coordinates[2];
    fetch_ahead<2 * kPackBytes>(call.grid + row());
    load_rows<2>(call.grid + row(), coordinates, left);
    GRADGUARD_UNROLL
    for (int a = 0; a < 2; ++a) {
      const Taps<V, N> taps(coordinates[a], axes[a]);
      const auto size = static_cast<std::int32_t>(call.sizes[a]);
      const auto stride = static_cast<std::int32_t>(a == 0 ? 1 : call.sizes[0]);
      GRADGUARD_UNROLL
      for (int n = 0; n < N; ++n) {
        const auto index = __builtin_convertvector(taps.index[n], Offsets<T>);
        stencil_.offset[a][n][0] = (index >= 0) & (index < size) ? index * stride : splat<Offsets<T>>(kOutsidePlane);
        stencil_.weight[a][n][0] = taps.weight[n], stencil_.slope[a][n][0] = taps.slope[n];
      }
      stencil_.gain[a][0] = taps.gain;
      reaches_ &= taps.reach(axes[a]);
    }
  }

  GRADGUARD_INLINE void forward() const {
    for (Count plane = image_ * call_.channels; plane < (image_ + 1) * call_.channels; ++plane) {
      const V values = stencil_.template value<V>(0, Read{call_.input + plane * plane_});
      store(call_.result + plane * call_.samples + sample_, values, left_);
    }
  }

  GRADGUARD_INLINE void backward() const {
    V sums[2] = {};
    for (Count plane = image_ * call_.channels; plane < (image_ + 1) * call_.channels; ++plane) {
      const V cotangent = load<V>(call_.cotangent + plane * call_.samples + sample_, left_);
      if (call_.grid_gradient && N > 1) {
        V along[2];
        stencil_.slopes(0, Read{call_.input + plane * plane_}, along);
        for (int a = 0; a < 2; ++a) sums[a] = multiply_add(along[a], cotangent, sums[a]);
      }
      // Lanes past the end have a cotangent of zero, so they add nothing.
      if (call_.input_gradient) stencil_.spread(0, cotangent, Add{call_.input_gradient + plane * plane_});
    }
    if (!call_.grid_gradient) return;
    for (int a = 0; a < 2; ++a) {
      const V gain = stencil_.gain[a][0];
      sums[a] = reaches_ & (gain != T(0)) ? gain * sums[a] : V{};
    }
    store_rows<2>(call_.grid_gradient + row(), sums, left_);
  }

 private:
  using V = Pack<T>;

  struct Read {
    const T* plane;
    GRADGUARD_INLINE V operator()(Offsets<T> offsets) const { return gather(plane, offsets); }
  };

  struct Add {
    T* plane;
    GRADGUARD_INLINE void operator()(Offsets<T> offsets, V shares) const {
      GRADGUARD_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if (offsets[i] >= 0) plane[offsets[i]] += shares[i];
      }
    }
  };

  Count row() const { return (image_ * call_.samples + sample_) * 2; }

  const SamplingCall<T>& call_;
  const Count image_, sample_, left_, plane_;
  Stencils<V, Offsets<T>, 2, N, 1> stencil_;
  decltype(V{} > V{}) reaches_ = V{} == V{};
};

template <typename T, int N>
void sample_in_packs(const SamplingCall<T> call, Count image, Count begin, Count end) {
  const Axis<T> axes[2] = {{call, 0}, {call, 1}};
  if (call.cotangent) {
    for (Count i = begin; i < end; i += kLanes<T>) SamplePack<T, N>(call, axes, image, i, end - i).backward();
  } else {
    for (Count i = begin; i < end; i += kLanes<T>) SamplePack<T, N>(call, axes, image, i, end - i).forward();
  }
}

}  // namespace gradguard

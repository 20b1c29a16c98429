// A pixel is the sum over its layers of alpha * share * feature. The blends differ only in the share.
#pragma once

#include "kernels.h"
#include "maths/lanes.h"

namespace gradguard {

// One pixel's running state. Call `count` on each layer, then `share` front to back. For gradients, go on to
// `weigh` each layer, then `gradient` back to front. A skipped layer has an alpha and a pull of zero.
// A layer's pull is its feature dotted with the pixel's cotangent.
template <Blend Kind, typename V>
class Blender {
 public:
  static constexpr bool kNeedsTotals = Kind == Blend::kNormalised;

  GRADGUARD_INLINE void count(V alpha) { total_ += alpha; }

  GRADGUARD_INLINE V share(V alpha) {
    if constexpr (Kind == Blend::kNormalised) {
      return T(1) / (total_ < kLeastTotal ? splat<V>(kLeastTotal) : total_);
    } else {
      const V reaching = light_;
      if constexpr (Kind == Blend::kAlpha) light_ *= T(1) - alpha;
      return reaching;
    }
  }

  GRADGUARD_INLINE void weigh(V alpha, V share, V pull) {
    displaced_ = total_ < kLeastTotal ? V{} : multiply_add(alpha * share, pull, displaced_);
  }

  // More alpha adds this layer's pull and displaces that of others: those behind it, or all in proportion.
  // Carrying the pull from behind is what spares the usual division by 1 - alpha.
  GRADGUARD_INLINE V gradient(V alpha, V share, V pull) {
    const V result = share * (pull - displaced_);
    if constexpr (Kind == Blend::kAlpha) displaced_ = multiply_add(T(1) - alpha, displaced_, alpha * pull);
    return result;
  }

 private:
  using T = Lane<V>;
  static constexpr T kLeastTotal = T(1e-4);  // PyTorch3D's floor
  V light_ = splat<V>(1), total_{}, displaced_{};
};

// One pixel, with the features as they lie: a CUDA thread's work.
template <Blend Kind, typename T, typename Index>
class Pixel {
 public:
  GRADGUARD_INLINE Pixel(const CompositingCall<T>& call, Count image, Count pixel)
      : call_(call),
        first_layer_(image * call.layers * call.pixels + pixel),
        first_channel_(image * call.channels * call.pixels + pixel) {
    if constexpr (Blender<Kind, T>::kNeedsTotals) {
      for (Count k = 0; k < call.layers; ++k) blender_.count(layer(k).alpha);
    }
  }

  // Returns whether every index was below the number of points.
  GRADGUARD_INLINE bool forward() const {
    bool in_range = true;
    // Four channels at a time, so that their sums stay in registers.
    for (Count channel = 0; channel == 0 || channel < call_.channels; channel += 4) {
      Blender<Kind, T> blender = blender_;
      T sums[4] = {};
      for (Count k = 0; k < call_.layers; ++k) {
        const Layer here = layer(k);
        in_range &= here.point < call_.points;
        if (!here.present) continue;
        const T weight = here.alpha * blender.share(here.alpha);
        GRADGUARD_UNROLL
        for (int c = 0; c < 4; ++c) {
          if (channel + c < call_.channels) sums[c] = multiply_add(weight, feature(channel + c, here), sums[c]);
        }
      }
      GRADGUARD_UNROLL
      for (int c = 0; c < 4; ++c) {
        if (channel + c < call_.channels) call_.result[first_channel_ + (channel + c) * call_.pixels] = sums[c];
      }
    }
    return in_range;
  }

  GRADGUARD_INLINE void backward() {
    for (Count k = 0; k < call_.layers; ++k) {
      const Layer here = layer(k);
      if (!here.present) continue;
      const T share = call_.alpha_gradient[here.at] = blender_.share(here.alpha);
      if constexpr (Blender<Kind, T>::kNeedsTotals) blender_.weigh(here.alpha, share, pull(here));
      for (Count c = 0; call_.feature_gradient && c < call_.channels; ++c) {
        accumulate(call_.feature_gradient + c * call_.points + here.point, here.alpha * share * cotangent(c));
      }
    }
    for (Count k = call_.layers - 1; k >= 0; --k) {
      const Layer here = layer(k);
      T& slot = call_.alpha_gradient[here.at];
      slot = here.present ? blender_.gradient(here.alpha, slot, pull(here)) : T(0);
    }
  }

 private:
  struct Layer {
    Count at, point;
    bool present;
    T alpha;
  };

  GRADGUARD_INLINE Layer layer(Count k) const {
    const Count at = first_layer_ + k * call_.pixels, point = static_cast<const Index*>(call_.indices)[at];
    const bool present = point >= 0 && point < call_.points;
    return {at, point, present, present ? call_.alphas[at] : T(0)};
  }

  GRADGUARD_INLINE T feature(Count c, const Layer& here) const { return call_.features[c * call_.points + here.point]; }
  GRADGUARD_INLINE T cotangent(Count c) const { return call_.cotangent[first_channel_ + c * call_.pixels]; }

  GRADGUARD_INLINE T pull(const Layer& here) const {
    T sum = 0;
    for (Count c = 0; c < call_.channels; ++c) sum = multiply_add(cotangent(c), feature(c, here), sum);
    return sum;
  }

  const CompositingCall<T>& call_;
  const Count first_layer_, first_channel_;
  Blender<Kind, T> blender_;
};

template <Blend Kind, typename IndexType>
struct Compositor {
  static constexpr Blend kKind = Kind;
  using Index = IndexType;
};

template <typename T, typename Body>
bool with_compositor(const CompositingCall<T>& call, Body body) {
  const auto with_index = [&](auto index) {
    using Index = decltype(index);
    switch (call.blend) {
      case Blend::kAlpha: return body(Compositor<Blend::kAlpha, Index>{});
      case Blend::kNormalised: return body(Compositor<Blend::kNormalised, Index>{});
      default: return body(Compositor<Blend::kWeighted, Index>{});
    }
  };
  return call.wide_indices ? with_index(std::int64_t{}) : with_index(std::int32_t{});
}

}  // namespace gradguard

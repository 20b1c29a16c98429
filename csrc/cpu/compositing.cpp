#include "maths/compositing.h"

#include <atomic>
#include <limits>

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/transpose.h"

namespace gradguard {
namespace {

constexpr int kTile = 256;
constexpr Count kEntriesWorthAThread = 8192;
constexpr Count kMostPointsPerEntry = 4;

// The features, four channels side by side, so that a layer is one load instead of four gathers.
// Each group of channels ends in a spare point, where skipped layers go: it reads as zero, and sums there are dropped.
template <typename T>
class QuadTable {
 public:
  explicit QuadTable(const CompositingCall<T>& call)
      : rows_(call.points + 1), size_(divided_up(call.channels, 4) * rows_), quads_(new Quad<T>[size_]()) {}

  Quad<T>* group_of(Count channel) const { return quads_.get() + channel / 4 * rows_; }

  void add(const QuadTable& other) {
    for (Count i = 0; i < size_; ++i) quads_[i] += other.quads_[i];
  }

 private:
  Count rows_, size_;
  std::unique_ptr<Quad<T>[]> quads_;
};

// A run of pixels through all their layers. The blend goes across pixels in packs; the features go in quads.
template <Blend Kind, typename T>
class Tile {
 public:
  Tile(const CompositingCall<T>& call, const QuadTable<T>& features)
      : call_(call), features_(features), layers_(scratch<Layer>(call.layers)) {}

  // Moves to the tile with this number. Returns whether every index in it is below the number of points.
  template <typename Index>
  bool open(Count number) {
    const Count per_image = divided_up(call_.pixels, kTile);
    image_ = number / per_image, start_ = number % per_image * kTile;
    count_ = static_cast<int>(std::min<Count>(kTile, call_.pixels - start_));
    std::fill_n(blenders_, kTile / kLanes<T>, Blender<Kind, V>{});
    bool in_range = true;
    for (Count k = 0; k < call_.layers; ++k) {
      in_range &= read_points(static_cast<const Index*>(call_.indices) + layer_at(k), layers_[k].point);
      const T* alphas = call_.alphas + layer_at(k);
      each_pack(k, [&](Layer& layer, auto& blender, int i) {
        const V alpha = present(layer, i) ? load<V>(alphas + i, count_ - i) : V{};
        store(layer.alpha + i, alpha);
        if constexpr (kNeedsTotals) blender.count(alpha);
      });
    }
    for (Count k = 0; k < call_.layers; ++k) {
      each_pack(k, [&](Layer& layer, auto& blender, int i) {
        const V alpha = load<V>(layer.alpha + i), share = blender.share(alpha);
        store(layer.share + i, share);
        store(layer.weight + i, alpha * share);
      });
    }
    return in_range;
  }

  void forward() {
    const int count = count_;
    for (Count channel = 0; channel < call_.channels; channel += 4) {
      const Q* features = features_.group_of(channel);
      Q sums[kTile] = {};
      for (Count k = 0; k < call_.layers; ++k) {
        const Layer& layer = layers_[k];
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) {
          sums[i] = multiply_add(features[layer.point[i]], splat<Q>(layer.weight[i]), sums[i]);
        }
      }
      deinterleave(sums, count, call_.result + channel_at(channel), call_.pixels, call_.channels - channel);
    }
  }

  void backward(QuadTable<T>* feature_gradient) {
    const int count = count_;
    Q cotangents[kTile], products[kTile] = {};
    for (Count channel = 0; channel < call_.channels; channel += 4) {
      interleave(call_.cotangent + channel_at(channel), call_.pixels, call_.channels - channel, count, cotangents);
      const Q* features = features_.group_of(channel);
      for (Count k = 0; k < call_.layers; ++k) {
        const Layer& here = layers_[k];
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) products[i] = features[here.point[i]] * cotangents[i];
        each_pack(k, [&](Layer& layer, auto&, int i) {
          const V pull = present(layer, i) ? channel_sums<T>(products + i) : V{};
          store(layer.pull + i, channel == 0 ? pull : pull + load<V>(layer.pull + i));
        });
        if (!feature_gradient) continue;
        Q* sums = feature_gradient->group_of(channel);
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) {
          sums[here.point[i]] = multiply_add(cotangents[i], splat<Q>(here.weight[i]), sums[here.point[i]]);
        }
      }
    }
    write_alpha_gradient();
  }

 private:
  using V = Pack<T>;
  using Q = Quad<T>;
  static constexpr bool kNeedsTotals = Blender<Kind, V>::kNeedsTotals;

  struct alignas(64) Layer {
    std::int32_t point[kTile];
    T alpha[kTile], share[kTile], weight[kTile], pull[kTile];
  };

  Count layer_at(Count k) const { return (image_ * call_.layers + k) * call_.pixels + start_; }
  Count channel_at(Count channel) const { return (image_ * call_.channels + channel) * call_.pixels + start_; }

  template <typename Body>
  GRADGUARD_INLINE void each_pack(Count k, Body body) {
    Layer& layer = layers_[k];
    for (int i = 0, count = count_; i < count; i += kLanes<T>) body(layer, blenders_[i / kLanes<T>], i);
  }

  GRADGUARD_INLINE auto present(const Layer& layer, int i) const {
    const auto points = load<Vector<std::int32_t, kLanes<T>>>(layer.point + i);
    return __builtin_convertvector(points != static_cast<std::int32_t>(call_.points), decltype(V{} > V{}));
  }

  template <typename Index>
  bool read_points(const Index* indices, std::int32_t* __restrict points) const {
    const auto spare = static_cast<Index>(call_.points);
    Index past_the_end = 0;
    for (int i = 0, count = count_; i < count; ++i) {
      const Index index = indices[i];
      past_the_end |= index >= spare ? Index{-1} : Index{0};
      points[i] = static_cast<std::int32_t>((index >= 0) & (index < spare) ? index : spare);
    }
    std::fill(points + count_, points + kTile, static_cast<std::int32_t>(spare));
    return past_the_end == 0;
  }

  void write_alpha_gradient() {
    for (Count k = 0; kNeedsTotals && k < call_.layers; ++k) {
      each_pack(k, [&](Layer& layer, auto& blender, int i) {
        blender.weigh(load<V>(layer.alpha + i), load<V>(layer.share + i), load<V>(layer.pull + i));
      });
    }
    for (Count k = call_.layers - 1; k >= 0; --k) {
      T* target = call_.alpha_gradient + layer_at(k);
      each_pack(k, [&](Layer& layer, auto& blender, int i) {
        const V slope = blender.gradient(load<V>(layer.alpha + i), load<V>(layer.share + i), load<V>(layer.pull + i));
        store(target + i, present(layer, i) ? slope : V{}, count_ - i);
      });
    }
  }

  const CompositingCall<T> call_;
  const QuadTable<T>& features_;
  const std::unique_ptr<Layer[]> layers_;
  Blender<Kind, V> blenders_[kTile / kLanes<T>];
  Count image_ = 0, start_ = 0;
  int count_ = 0;
};

template <Blend Kind, typename T, typename Index>
bool composite_in_tiles(const CompositingCall<T>& call, int workers) {
  const QuadTable<T> features(call);
  for (Count c = 0; c < call.channels; c += 4) {
    interleave(call.features + c * call.points, call.points, call.channels - c, call.points, features.group_of(c));
  }
  // Each worker sums into its own table, which needs no atomics and gives the same sums every time.
  std::vector<std::unique_ptr<QuadTable<T>>> sums(workers);
  std::atomic<bool> in_range{true};
  in_parallel(call.batch * divided_up(call.pixels, kTile), workers, [&](int worker, Count first, Count last) {
    if (call.feature_gradient) sums[worker] = std::make_unique<QuadTable<T>>(call);
    Tile<Kind, T> tile(call, features);
    for (Count number = first; number < last; ++number) {
      if (!tile.template open<Index>(number)) in_range = false;
      call.cotangent ? tile.backward(sums[worker].get()) : tile.forward();
    }
  });
  if (!call.feature_gradient) return in_range;
  for (int worker = 1; worker < workers && sums[worker]; ++worker) sums[0]->add(*sums[worker]);
  for (Count c = 0; c < call.channels; c += 4) {
    deinterleave(sums[0]->group_of(c), call.points, call.feature_gradient + c * call.points, call.points,
                 call.channels - c);
  }
  return in_range;
}

template <Blend Kind, typename T, typename Index>
bool composite_in_place(const CompositingCall<T>& call, int workers) {
  if (call.feature_gradient) std::fill_n(call.feature_gradient, call.channels * call.points, T(0));
  std::atomic<bool> in_range{true};
  in_parallel(call.batch * call.pixels, call.feature_gradient ? 1 : workers, [&](int, Count first, Count last) {
    for (Count i = first; i < last; ++i) {
      Pixel<Kind, T, Index> pixel(call, i / call.pixels, i % call.pixels);
      if (call.cotangent) {
        pixel.backward();
      } else if (!pixel.forward()) {
        in_range = false;
      }
    }
  });
  return in_range;
}

}  // namespace

template <typename T>
bool composite(const CompositingCall<T>& call, const Launch& launch) {
  const Count entries = call.batch * call.layers * call.pixels;
  prefer_huge_pages(call.result, call.batch * call.channels * call.pixels * sizeof(T));
  prefer_huge_pages(call.alpha_gradient, entries * sizeof(T));
  const bool worth_copying = call.points < entries * kMostPointsPerEntry && call.pixels >= kLanes<T> &&
                             call.points < std::numeric_limits<std::int32_t>::max();
  // A worker with its own table must have more entries to add than the table has points.
  const Count grain = std::max(kEntriesWorthAThread, call.feature_gradient ? call.points : 0);
  const int workers = workers_for(entries, grain, launch);
  return with_compositor(call, [&](auto compositor) {
    using Chosen = decltype(compositor);
    return worth_copying ? composite_in_tiles<Chosen::kKind, T, typename Chosen::Index>(call, workers)
                         : composite_in_place<Chosen::kKind, T, typename Chosen::Index>(call, workers);
  });
}

template bool composite(const CompositingCall<float>&, const Launch&);
template bool composite(const CompositingCall<double>&, const Launch&);

}  // namespace gradguard

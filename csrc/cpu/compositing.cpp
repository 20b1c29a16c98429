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
  bool open(Count number) {
    const Count per_image = divided_up(call_.pixels, kTile);
    image_ = number / per_image, start_ = number % per_image * kTile;
    count_ = static_cast<int>(std::min<Count>(kTile, call_.pixels - start_));
    std::fill_n(blenders_, kPacks, Blender<Kind, V>{});
    return call_.wide_indices ? read_layers<std::int64_t>() : read_layers<std::int32_t>();
  }

  void forward() {
    for (Count channel = 0; channel < call_.channels; channel += 4) {
      const Q* features = features_.group_of(channel);
      Q sums[kTile] = {};
      for (Count k = 0; k < call_.layers; ++k) {
        const Layer& layer = layers_[k];
        const Lookahead next = lookahead(k);
        for (int p = 0, packs = this->packs(); p < packs; ++p) {
          next.fetch(p);
          GRADGUARD_UNROLL
          for (int j = 0; j < kWide; ++j) {
            Q& sum = sums[p * kWide + j];
            sum = multiply_add(features[layer.point[p][j]], splat<Q>(layer.weight[p][j]), sum);
          }
        }
      }
      deinterleave(sums, count_, call_.result + channel_at(channel), call_.pixels, call_.channels - channel);
    }
  }

  void backward(QuadTable<T>* feature_gradient) {
    Q cotangents[kTile] = {};
    for (Count channel = 0; channel < call_.channels; channel += 4) {
      interleave(call_.cotangent + channel_at(channel), call_.pixels, call_.channels - channel, count_, cotangents);
      const Q* features = features_.group_of(channel);
      Q* sums = feature_gradient ? feature_gradient->group_of(channel) : nullptr;
      for (Count k = 0; k < call_.layers; ++k) {
        Layer& layer = layers_[k];
        const Lookahead next = lookahead(k);
        for (int p = 0, packs = this->packs(); p < packs; ++p) {
          next.fetch(p);
          Q products[kWide];
          GRADGUARD_UNROLL
          for (int j = 0; j < kWide; ++j) {
            const auto point = layer.point[p][j];
            const Q cotangent = cotangents[p * kWide + j];
            products[j] = features[point] * cotangent;
            if (sums) sums[point] = multiply_add(cotangent, splat<Q>(layer.weight[p][j]), sums[point]);
          }
          const V pull = present(layer.point[p]) ? channel_sums<T>(products) : V{};
          layer.pull[p] = channel == 0 ? pull : pull + layer.pull[p];
        }
      }
    }
    write_alpha_gradient();
  }

 private:
  using V = Pack<T>;
  using Q = Quad<T>;
  static constexpr int kWide = kLanes<T>, kPacks = kTile / kWide;
  static constexpr bool kNeedsTotals = Blender<Kind, V>::kNeedsTotals;
  using Points = Vector<std::uint32_t, kWide>;
  using Signed = Vector<std::int32_t, kWide>;

  struct alignas(64) Layer {
    Points point[kPacks];
    V alpha[kPacks], share[kPacks], weight[kPacks], pull[kPacks];
  };

  // A tile's run in each layer is too short for the hardware's prefetcher, so the busy loops fetch the next tile's.
  // The addresses are integers because they may lie past the arrays, where a prefetch does nothing.
  struct Lookahead {
    std::uintptr_t indices, alphas, index_bytes;

    GRADGUARD_INLINE void fetch(int pack) const {
      __builtin_prefetch(reinterpret_cast<const void*>(indices + pack * kWide * index_bytes), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(alphas + pack * sizeof(V)), 0, 2);
    }
  };

  Lookahead lookahead(Count k) const {
    const std::uintptr_t at = layer_at(k) + kTile, index_bytes = call_.wide_indices ? 8 : 4;
    return {reinterpret_cast<std::uintptr_t>(call_.indices) + at * index_bytes,
            reinterpret_cast<std::uintptr_t>(call_.alphas) + at * sizeof(T), index_bytes};
  }

  int packs() const { return (count_ + kWide - 1) / kWide; }
  Count layer_at(Count k) const { return (image_ * call_.layers + k) * call_.pixels + start_; }
  Count channel_at(Count channel) const { return (image_ * call_.channels + channel) * call_.pixels + start_; }

  GRADGUARD_INLINE auto present(Points points) const {
    return __builtin_convertvector(points != static_cast<std::uint32_t>(call_.points), decltype(V{} > V{}));
  }

  // Negative indices stay negative, and those too large for 32 bits become the largest that is not.
  static GRADGUARD_INLINE Signed narrowed(const std::int32_t* indices) { return load<Signed>(indices); }
  static GRADGUARD_INLINE Signed narrowed(const std::int64_t* indices) {
    Vector<std::uint64_t, kWide> wide;
    std::memcpy(&wide, indices, sizeof(wide));
    const Signed low = __builtin_convertvector(wide, Signed), high = __builtin_convertvector(wide >> 32, Signed);
    return high < 0 ? high : (high > 0) | (low < 0) ? splat<Signed>(std::numeric_limits<std::int32_t>::max()) : low;
  }

  GRADGUARD_INLINE void share_out(Layer& layer, int p, V alpha) {
    const V share = blenders_[p].share(alpha);
    layer.share[p] = share, layer.weight[p] = alpha * share;
  }

  template <typename Index>
  bool read_layers() {
    const Signed spare = splat<Signed>(static_cast<std::int32_t>(call_.points));
    const int count = count_, packs = this->packs();
    Signed largest = splat<Signed>(-1);
    for (Count k = 0; k < call_.layers; ++k) {
      const Index* indices = static_cast<const Index*>(call_.indices) + layer_at(k);
      const T* alphas = call_.alphas + layer_at(k);
      Layer& layer = layers_[k];
      const auto read = [&](int p, const Index* some_indices, const T* some_alphas) __attribute__((always_inline)) {
        const Signed index = narrowed(some_indices);
        const Points points = Points(index) < Points(spare) ? Points(index) : Points(spare);
        const V alpha = present(points) ? load<V>(some_alphas) : V{};
        largest = index > largest ? index : largest;
        layer.point[p] = points, layer.alpha[p] = alpha;
        kNeedsTotals ? blenders_[p].count(alpha) : share_out(layer, p, alpha);
      };
      for (int p = 0; p < count / kWide; ++p) read(p, indices + p * kWide, alphas + p * kWide);
      if (const int rest = count % kWide) {
        Index last_indices[kWide];
        T last_alphas[kWide] = {};
        std::fill(std::copy_n(indices + count - rest, rest, last_indices), last_indices + kWide, -1);
        std::copy_n(alphas + count - rest, rest, last_alphas);
        read(packs - 1, last_indices, last_alphas);
      }
    }
    for (Count k = 0; kNeedsTotals && k < call_.layers; ++k) {
      for (int p = 0; p < packs; ++p) share_out(layers_[k], p, layers_[k].alpha[p]);
    }
    bool in_range = true;
    for (int j = 0; j < kWide; ++j) in_range &= largest[j] < call_.points;
    return in_range;
  }

  void write_alpha_gradient() {
    const int count = count_, packs = this->packs();
    for (Count k = 0; kNeedsTotals && k < call_.layers; ++k) {
      const Layer& layer = layers_[k];
      for (int p = 0; p < packs; ++p) blenders_[p].weigh(layer.alpha[p], layer.share[p], layer.pull[p]);
    }
    for (Count k = call_.layers - 1; k >= 0; --k) {
      const Layer& layer = layers_[k];
      T* target = call_.alpha_gradient + layer_at(k);
      for (int p = 0; p < packs; ++p) {
        const V slope = blenders_[p].gradient(layer.alpha[p], layer.share[p], layer.pull[p]);
        store(target + p * kWide, present(layer.point[p]) ? slope : V{}, count - p * kWide);
      }
    }
  }

  const CompositingCall<T> call_;
  const QuadTable<T>& features_;
  const std::unique_ptr<Layer[]> layers_;
  Blender<Kind, V> blenders_[kPacks];
  Count image_ = 0, start_ = 0;
  int count_ = 0;
};

template <Blend Kind, typename T>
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
      if (!tile.open(number)) in_range = false;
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
    return worth_copying ? composite_in_tiles<Chosen::kKind, T>(call, workers)
                         : composite_in_place<Chosen::kKind, T, typename Chosen::Index>(call, workers);
  });
}

template bool composite(const CompositingCall<float>&, const Launch&);
template bool composite(const CompositingCall<double>&, const Launch&);

}  // namespace gradguard

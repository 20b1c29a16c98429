// grid_sample for many samples of several channels.
#pragma once

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/transpose.h"
#include "maths/sampling.h"

namespace gradguard {

template <typename T>
Count cell_count(const SamplingCall<T>& call) {
  return (call.sizes[0] + 1) * (call.sizes[1] + 1) * (call.dims == 3 ? call.sizes[2] + 1 : 1);
}

// Four channels of one image at a time, copied side by side, so that a tap is one load instead of four gathers.
// Each axis has one more cell, where all outside taps go: it reads as zero, and what is added to it is dropped.
template <typename T, int Dims, int N>
class QuadSampler {
 public:
  explicit QuadSampler(const SamplingCall<T>& call)
      : call_(call), plane_(call.sizes[0] * call.sizes[1] * call.sizes[2]), cells_(scratch<Q>(cell_count(call))) {
    clear();
  }

  void forward(Count image, Count channel, Count begin, Count end) {
    copy_in(image, channel);
    const auto read = [cells = cells_.get()](Offset offset) { return cells[offset]; };
    for (Count start = begin; start < end; start += kBlock) {
      const int count = locate<false>(image, start, end);
      for (int i = 0; i < count; ++i) block_[i] = stencils_.template value<Q>(i, read);
      deinterleave(block_, count, call_.result + sample_at(image, channel, start), call_.samples,
                   call_.channels - channel);
    }
  }

  // Channel 0 sets the gradient, and later channels add to it.
  void grid_backward(Count image, Count channel, Count begin, Count end) {
    copy_in(image, channel);
    const auto read = [cells = cells_.get()](Offset offset) { return cells[offset]; };
    Q products[Dims][kBlock] = {};
    for (Count start = begin; start < end; start += kBlock) {
      const int count = locate<true>(image, start, end);
      load_cotangents(image, channel, start, count);
      for (int i = 0; i < count; ++i) {
        Q along[Dims];
        stencils_.slopes(i, read, along);
        for (int a = 0; a < Dims; ++a) products[a][i] = along[a] * block_[i];
      }
      for (int i = 0; i < count; i += kLanes<T>) {
        T* rows = call_.grid_gradient + (image * call_.samples + start + i) * Dims;
        fetch_ahead<Dims * kPackBytes>(rows);
        // A store may spill into the next row, unless that already holds a sum.
        const Count left = channel == 0 ? end - start - i : std::min(count - i, kLanes<T>);
        V sums[Dims] = {};
        if (channel > 0) load_rows<Dims>(rows, sums, end - start - i);
        for (int a = 0; a < Dims; ++a) {
          const V gain = load<V>(stencils_.gain[a] + i);
          sums[a] += gain == T(0) ? V{} : gain * channel_sums<T>(products[a] + i);
        }
        store_rows<Dims>(rows, sums, left);
      }
    }
  }

  void input_backward(Count image, Count channel) {
    const auto add = [cells = cells_.get()](Offset offset, Q share) { cells[offset] += share; };
    for (Count start = 0; start < call_.samples; start += kBlock) {
      const int count = locate<false>(image, start, call_.samples);
      load_cotangents(image, channel, start, count);
      for (int i = 0; i < count; ++i) stencils_.spread(i, block_[i], add);
    }
    T* planes = call_.input_gradient + (image * call_.channels + channel) * plane_;
    each_row([&](Count pixel, Q* cells) {
      deinterleave(cells, call_.sizes[0], planes + pixel, plane_, call_.channels - channel);
    });
  }

  void clear() { std::fill_n(cells_.get(), cell_count(call_), Q{}); }

 private:
  static constexpr int kBlock = 128;
  using V = Pack<T>;
  using Q = Quad<T>;
  using Offset = std::uint32_t;

  Count sample_at(Count image, Count channel, Count sample) const {
    return (image * call_.channels + channel) * call_.samples + sample;
  }

  template <typename Body>
  void each_row(Body body) {
    const Count width = call_.sizes[0], height = call_.sizes[1];
    for (Count z = 0; z < call_.sizes[2]; ++z) {
      for (Count y = 0; y < height; ++y) body((z * height + y) * width, &cells_[(z * (height + 1) + y) * (width + 1)]);
    }
  }

  void copy_in(Count image, Count channel) {
    const T* planes = call_.input + (image * call_.channels + channel) * plane_;
    each_row([&](Count pixel, Q* cells) {
      interleave(planes + pixel, plane_, call_.channels - channel, call_.sizes[0], cells);
    });
  }

  void load_cotangents(Count image, Count channel, Count start, int count) {
    interleave(call_.cotangent + sample_at(image, channel, start), call_.samples, call_.channels - channel, count,
               block_);
  }

  // Fills the stencils of the block at `start`, and returns how many samples it has.
  template <bool WithSlopes>
  __attribute__((noinline)) int locate(Count image, Count start, Count end) {
    const int count = static_cast<int>(std::min<Count>(kBlock, end - start));
    const T* grid = call_.grid + (image * call_.samples + start) * Dims;
    const Axis<T> axes[3] = {{call_, 0}, {call_, 1}, {call_, 2}};
    for (int i = 0; i < count; i += kLanes<T>) {
      V coordinates[Dims], gains[Dims];
      fetch_ahead<Dims * kPackBytes>(grid + i * Dims);
      load_rows<Dims>(grid + i * Dims, coordinates, end - start - i);
      auto reaches = V{} == V{};
      T stride = 1;
      GRADGUARD_UNROLL
      for (int a = 0; a < Dims; ++a) {
        const Taps<V, N> taps(coordinates[a], axes[a]);
        GRADGUARD_UNROLL
        for (int n = 0; n < N; ++n) {
          const V index = taps.index[n], spare = splat<V>(axes[a].size);
          const V cell = (index >= T(0)) & (index < spare) ? index : spare;
          const auto offsets = __builtin_convertvector(cell * stride, Vector<std::int32_t, kLanes<T>>);
          store(reinterpret_cast<std::int32_t*>(stencils_.offset[a][n] + i), offsets);
          store(stencils_.weight[a][n] + i, taps.weight[n]);
          if (WithSlopes && N > 2) store(stencils_.slope[a][n] + i, taps.slope[n]);
        }
        gains[a] = taps.gain;
        reaches &= taps.reach(axes[a]);
        stride *= axes[a].size + 1;
      }
      if constexpr (WithSlopes) {
        for (int a = 0; a < Dims; ++a) store(stencils_.gain[a] + i, reaches ? gains[a] : V{});
      }
    }
    return count;
  }

  const SamplingCall<T> call_;
  const Count plane_;
  const std::unique_ptr<Q[]> cells_;
  alignas(64) Stencils<T, Offset, Dims, N, kBlock> stencils_;
  alignas(64) Q block_[kBlock];
};

// The gradients take a pass each, so that only one copy of the image competes for the cache.
template <typename T, int Dims, int N>
void sample_in_quads(const SamplingCall<T>& call, int workers) {
  using Sampler = QuadSampler<T, Dims, N>;
  if (call.result || (call.grid_gradient && N > 1)) {
    in_parallel(call.batch * call.samples, workers, [&](int, Count first, Count last) {
      Sampler sampler(call);
      each_run(first, last, call.samples, [&](Count image, Count begin, Count end) {
        for (Count channel = 0; channel < call.channels; channel += 4) {
          call.result ? sampler.forward(image, channel, begin, end) : sampler.grid_backward(image, channel, begin, end);
        }
      });
    });
  } else if (call.grid_gradient) {
    std::fill_n(call.grid_gradient, call.batch * call.samples * Dims, T(0));
  }
  if (!call.input_gradient) return;
  const Count groups = divided_up(call.channels, 4);
  in_parallel(call.batch * groups, workers, [&](int, Count first, Count last) {
    Sampler sampler(call);
    for (Count task = first; task < last; ++task) {
      if (task > first) sampler.clear();
      sampler.input_backward(task / groups, task % groups * 4);
    }
  });
}

}  // namespace gradguard

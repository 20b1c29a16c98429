#include "cuda/launch.cuh"
#include "maths/sampling.h"

namespace gradguard {
namespace {

template <typename T, typename Shape, bool Backward>
__global__ void sample(const SamplingCall<T> call) {
  for (Count i = first_item(); i < call.batch * call.samples; i += item_stride()) {
    const Sample<T, Shape::kDims, Shape::kTaps> one(call, i / call.samples, i % call.samples);
    if constexpr (Backward) {
      one.backward(call);
    } else {
      one.forward(call);
    }
  }
}

}  // namespace

template <typename T>
void grid_sample(const SamplingCall<T>& call, const Launch& launch) {
  const Queue queue(launch);
  const Count plane = call.sizes[0] * call.sizes[1] * call.sizes[2];
  queue.zero(call.input_gradient, call.batch * call.channels * plane * sizeof(T));
  with_stencil_shape(call, [&](auto shape) {
    using Shape = decltype(shape);
    queue.run(call.cotangent ? sample<T, Shape, true> : sample<T, Shape, false>, call.batch * call.samples, call);
  });
}

template void grid_sample(const SamplingCall<float>&, const Launch&);
template void grid_sample(const SamplingCall<double>&, const Launch&);

}  // namespace gradguard

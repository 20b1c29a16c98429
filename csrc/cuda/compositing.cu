#include "cuda/launch.cuh"
#include "maths/compositing.h"

namespace gradguard {
namespace {

template <typename T, typename Chosen>
__global__ void composite_forward(const CompositingCall<T> call, int* past_the_end) {
  for (Count i = first_item(); i < call.batch * call.pixels; i += item_stride()) {
    const Pixel<Chosen::kKind, T, typename Chosen::Index> pixel(call, i / call.pixels, i % call.pixels);
    if (!pixel.forward()) *past_the_end = 1;
  }
}

template <typename T, typename Chosen>
__global__ void composite_backward(const CompositingCall<T> call) {
  for (Count i = first_item(); i < call.batch * call.pixels; i += item_stride()) {
    Pixel<Chosen::kKind, T, typename Chosen::Index>(call, i / call.pixels, i % call.pixels).backward();
  }
}

}  // namespace

template <typename T>
bool composite(const CompositingCall<T>& call, const Launch& launch) {
  const Queue queue(launch);
  return with_compositor(call, [&](auto compositor) {
    using Chosen = decltype(compositor);
    if (call.cotangent) {
      queue.zero(call.feature_gradient, call.channels * call.points * sizeof(T));
      queue.run(composite_backward<T, Chosen>, call.batch * call.pixels, call);
      return true;
    }
    queue.run(composite_forward<T, Chosen>, call.batch * call.pixels, call, queue.lowered_flag());
    return !queue.flag_was_raised();
  });
}

template bool composite(const CompositingCall<float>&, const Launch&);
template bool composite(const CompositingCall<double>&, const Launch&);

}  // namespace gradguard

#include "cuda/launch.cuh"
#include "maths/conversions.h"

namespace gradguard {
namespace {

// A thread owns a row, but rows pass through shared memory so that a warp reads and writes whole cache lines.
// Every thread of the block must call these.
template <int Width, typename T>
__device__ void load_row(const T* source, int rows, T* staging, T* row) {
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const int at = i * kThreads + thread;
    staging[at] = at < rows * Width ? source[at] : T(0);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Width; ++i) row[i] = staging[thread * Width + i];
  __syncthreads();
}

template <int Width, typename T>
__device__ void store_row(T* target, int rows, T* staging, const T* row) {
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < Width; ++i) staging[thread * Width + i] = row[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const int at = i * kThreads + thread;
    if (at < rows * Width) target[at] = staging[at];
  }
  __syncthreads();
}

template <typename Op, typename T, bool Backward>
__global__ void convert_rows(const Op op, const ConversionCall<T> call) {
  __shared__ T staging[kThreads * (Op::kIn > Op::kOut ? Op::kIn : Op::kOut)];
  for (Count first = Count{blockIdx.x} * kThreads; first < call.rows; first += item_stride()) {
    const int rows = static_cast<int>(min(Count{kThreads}, call.rows - first));
    T in[Op::kIn], out[Op::kOut];
    load_row<Op::kIn>(call.source + first * Op::kIn, rows, staging, in);
    if constexpr (Backward) {
      T gradient[Op::kIn];
      load_row<Op::kOut>(call.cotangent + first * Op::kOut, rows, staging, out);
      op.backward(in, out, gradient);
      store_row<Op::kIn>(call.result + first * Op::kIn, rows, staging, gradient);
    } else {
      op.forward(in, out);
      store_row<Op::kOut>(call.result + first * Op::kOut, rows, staging, out);
    }
  }
}

}  // namespace

template <typename T>
void convert(const ConversionCall<T>& call, const Launch& launch) {
  with_conversion(call, [&](auto op) {
    using Op = decltype(op);
    Queue(launch).run(call.cotangent ? convert_rows<Op, T, true> : convert_rows<Op, T, false>, call.rows, op, call);
  });
}

template void convert(const ConversionCall<float>&, const Launch&);
template void convert(const ConversionCall<double>&, const Launch&);

}  // namespace gradguard

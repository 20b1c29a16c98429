#include "maths/conversions.h"

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/transpose.h"

namespace gradguard {
namespace {

constexpr Count kRowsWorthAThread = 4096;

// Both passes go a pack of rows at a time, and then row by row, as a CUDA thread does.
template <typename Op, typename T>
void forward_rows(const Op op, const T* source, T* result, Count rows) {
  Count row = 0;
  for (; rows - row >= kRowsTouched<T, std::min(Op::kIn, Op::kOut)>; row += kLanes<T>) {
    Pack<T> in[Op::kIn], out[Op::kOut];
    fetch_ahead<Op::kIn * kPackBytes>(source + row * Op::kIn);
    fetch_ahead<Op::kOut * kPackBytes>(result + row * Op::kOut);
    load_rows<Op::kIn>(source + row * Op::kIn, in);
    op.forward(in, out);
    store_rows<Op::kOut>(result + row * Op::kOut, out);
  }
  for (; row < rows; ++row) op.forward(source + row * Op::kIn, result + row * Op::kOut);
}

template <typename Op, typename T>
void backward_rows(const Op op, const T* source, const T* cotangent, T* result, Count rows) {
  Count row = 0;
  for (; rows - row >= kRowsTouched<T, std::min(Op::kIn, Op::kOut)>; row += kLanes<T>) {
    Pack<T> in[Op::kIn], dout[Op::kOut], din[Op::kIn];
    fetch_ahead<Op::kIn * kPackBytes>(source + row * Op::kIn);
    fetch_ahead<Op::kOut * kPackBytes>(cotangent + row * Op::kOut);
    fetch_ahead<Op::kIn * kPackBytes>(result + row * Op::kIn);
    load_rows<Op::kIn>(source + row * Op::kIn, in);
    load_rows<Op::kOut>(cotangent + row * Op::kOut, dout);
    op.backward(in, dout, din);
    store_rows<Op::kIn>(result + row * Op::kIn, din);
  }
  for (; row < rows; ++row) op.backward(source + row * Op::kIn, cotangent + row * Op::kOut, result + row * Op::kIn);
}

}  // namespace

template <typename T>
void convert(const ConversionCall<T>& call, const Launch& launch) {
  with_conversion(call, [&](auto op) {
    using Op = decltype(op);
    prefer_huge_pages(call.result, call.rows * (call.cotangent ? Op::kIn : Op::kOut) * sizeof(T));
    in_parallel(call.rows, workers_for(call.rows, kRowsWorthAThread, launch), [&](int, Count begin, Count end) {
      const T* source = call.source + begin * Op::kIn;
      if (call.cotangent) {
        backward_rows(op, source, call.cotangent + begin * Op::kOut, call.result + begin * Op::kIn, end - begin);
      } else {
        forward_rows(op, source, call.result + begin * Op::kOut, end - begin);
      }
    });
  });
}

template void convert(const ConversionCall<float>&, const Launch&);
template void convert(const ConversionCall<double>&, const Launch&);

}  // namespace gradguard

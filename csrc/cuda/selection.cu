#include "cuda/launch.cuh"
#include "maths/words.h"

namespace gradguard {
namespace {

// Each thread moves several elements, a block's width apart, to keep enough loads in flight.
constexpr int kPerThread = 4;

template <typename Word>
__device__ Word word_of(Operand operand, Count i) {
  return __ldg(static_cast<const Word*>(operand.data) + i * operand.step);
}

template <typename Body>
__device__ void each_element(Count count, Body body) {
  constexpr Count kPerBlock = kThreads * kPerThread;
  for (Count first = blockIdx.x * kPerBlock + threadIdx.x; first < count; first += gridDim.x * kPerBlock) {
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      if (first + j * kThreads < count) body(first + j * kThreads);
    }
  }
}

template <typename Word>
__global__ void select_words(const std::uint8_t* __restrict__ condition, Operand on_true, Operand on_false,
                             Word* __restrict__ result, Count count) {
  each_element(count, [&](Count i) {
    result[i] = blended(mask_of<Word>(condition[i]), word_of<Word>(on_true, i), word_of<Word>(on_false, i));
  });
}

template <typename Word>
__global__ void split_words(const std::uint8_t* __restrict__ condition, Operand source, Word* __restrict__ on_true,
                            Word* __restrict__ on_false, Count count) {
  each_element(count, [&](Count i) {
    const Word mask = mask_of<Word>(condition[i]), word = word_of<Word>(source, i);
    on_true[i] = blended(mask, word, Word{0});
    on_false[i] = blended(mask, Word{0}, word);
  });
}

Count threads_for(Count count) { return (count + kPerThread - 1) / kPerThread; }

}  // namespace

void select(const std::uint8_t* condition, Operand on_true, Operand on_false, void* result, Count count, int width,
            const Launch& launch) {
  with_word(width, [&](auto word) {
    using Word = decltype(word);
    Queue(launch).run(select_words<Word>, threads_for(count), condition, on_true, on_false, static_cast<Word*>(result),
                      count);
  });
}

void split(const std::uint8_t* condition, Operand source, void* on_true, void* on_false, Count count, int width,
           const Launch& launch) {
  with_word(width, [&](auto word) {
    using Word = decltype(word);
    Queue(launch).run(split_words<Word>, threads_for(count), condition, source, static_cast<Word*>(on_true),
                      static_cast<Word*>(on_false), count);
  });
}

}  // namespace gradguard

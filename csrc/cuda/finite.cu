#include "cuda/launch.cuh"
#include "maths/words.h"

namespace gradguard {
namespace {

constexpr int kSpansPerLaunch = 80;
constexpr Count kChunkBytes = 64 * 1024;

// Passed by value, which saves a copy to the device. Span i owns the chunks from ends[i - 1] up to ends[i].
struct Batch {
  Span spans[kSpansPerLaunch];
  Count ends[kSpansPerLaunch];
  int size;
};
static_assert(sizeof(Batch) + sizeof(int*) <= 4096, "kernel arguments are limited to 4 KiB");

template <typename Word>
__device__ bool chunk_has_non_finite(const Span span, Count chunk) {
  constexpr int kWide = 16 / sizeof(Word);
  constexpr Count kChunkWords = kChunkBytes / sizeof(Word);
  const Word* words = static_cast<const Word*>(span.data) + chunk * kChunkWords;
  const int count = static_cast<int>(min(kChunkWords, static_cast<Count>(span.words) - chunk * kChunkWords));
  // A view may start anywhere, so single words lead up to the first 16-byte boundary.
  const auto to_boundary = (16 - reinterpret_cast<std::uintptr_t>(words) % 16) % 16;
  const int head = min(count, static_cast<int>(to_boundary / sizeof(Word)));
  const int bundles = (count - head) / kWide, tail = head + bundles * kWide, thread = threadIdx.x;
  bool found = thread < head && non_finite(words[thread], span.format);
  found |= tail + thread < count && non_finite(words[tail + thread], span.format);
#pragma unroll 4
  for (int i = thread; i < bundles; i += kThreads) {
    const auto bundle = reinterpret_cast<const Bundle<Word, kWide>*>(words + head)[i];
#pragma unroll
    for (int j = 0; j < kWide; ++j) found |= non_finite(bundle.values[j], span.format);
  }
  return found;
}

__global__ void scan(const Batch batch, int* flag) {
  int owner = 0;
  for (Count chunk = blockIdx.x; chunk < batch.ends[batch.size - 1]; chunk += gridDim.x) {
    while (chunk >= batch.ends[owner]) ++owner;
    const Span span = batch.spans[owner];
    const Count local = chunk - (owner == 0 ? 0 : batch.ends[owner - 1]);
    const bool found = span.format.bytes == 1   ? chunk_has_non_finite<std::uint8_t>(span, local)
                       : span.format.bytes == 2 ? chunk_has_non_finite<std::uint16_t>(span, local)
                       : span.format.bytes == 4 ? chunk_has_non_finite<std::uint32_t>(span, local)
                                                : chunk_has_non_finite<std::uint64_t>(span, local);
    if (found) *flag = 1;
  }
}

}  // namespace

bool all_finite(const std::vector<Span>& spans, const Launch& launch) {
  const Queue queue(launch);
  int* flag = queue.lowered_flag();
  for (std::size_t first = 0; first < spans.size(); first += kSpansPerLaunch) {
    Batch batch{};
    batch.size = static_cast<int>(std::min<std::size_t>(kSpansPerLaunch, spans.size() - first));
    Count chunks = 0;
    for (int i = 0; i < batch.size; ++i) {
      const Span& span = batch.spans[i] = spans[first + i];
      batch.ends[i] = chunks += (span.words * span.format.bytes + kChunkBytes - 1) / kChunkBytes;
    }
    queue.run(scan, chunks * kThreads, batch, flag);
  }
  return !queue.flag_was_raised();
}

}  // namespace gradguard

#include <algorithm>
#include <atomic>
#include <cstring>

#include "finite.h"

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__)
#define GRADGUARD_SIMD __attribute__((target_clones("avx2", "default")))
#define GRADGUARD_INLINE inline __attribute__((always_inline))
#else
#define GRADGUARD_SIMD
#define GRADGUARD_INLINE inline
#endif

namespace gradguard {
namespace {

constexpr std::size_t kChunkBytes = 128 * 1024;
constexpr std::size_t kBytesWorthThreads = 512 * 1024;

template <typename Word>
GRADGUARD_INLINE bool words_finite(const Span& span) {
  const auto* bytes = static_cast<const unsigned char*>(span.data);
  const auto mask = static_cast<Word>(span.format.mask);
  const auto pattern = static_cast<Word>(span.format.pattern);
  Word found = 0;
  // No early exit, so that the loop vectorises.
#pragma GCC unroll 4
  for (std::size_t i = 0; i < span.words; ++i) {
    Word word;
    std::memcpy(&word, bytes + i * sizeof(Word), sizeof(Word));
    found |= static_cast<Word>(word & mask) == pattern ? static_cast<Word>(-1) : Word{0};
  }
  return found == 0;
}

GRADGUARD_SIMD bool span_finite(const Span& span) {
  switch (span.format.bytes) {
    case 1: return words_finite<std::uint8_t>(span);
    case 2: return words_finite<std::uint16_t>(span);
    case 4: return words_finite<std::uint32_t>(span);
    default: return words_finite<std::uint64_t>(span);
  }
}

std::vector<Span> in_chunks(const std::vector<Span>& spans) {
  std::vector<Span> chunks;
  for (const Span& span : spans) {
    const std::size_t step = kChunkBytes / span.format.bytes;
    for (std::size_t start = 0; start < span.words; start += step) {
      const char* data = static_cast<const char*>(span.data) + start * span.format.bytes;
      chunks.push_back({data, std::min(step, span.words - start), span.format});
    }
  }
  return chunks;
}

}  // namespace

bool all_finite_cpu(const std::vector<Span>& spans, int threads) {
  std::size_t bytes = 0;
  for (const Span& span : spans) bytes += span.words * span.format.bytes;
  if (threads < 2 || bytes < kBytesWorthThreads) {
    return std::all_of(spans.begin(), spans.end(), [](const Span& span) { return span_finite(span); });
  }

  const std::vector<Span> chunks = in_chunks(spans);
  const auto count = static_cast<std::ptrdiff_t>(chunks.size());
  std::atomic<bool> finite{true};
#pragma omp parallel for num_threads(threads) schedule(static)
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    if (finite.load(std::memory_order_relaxed) && !span_finite(chunks[i])) {
      finite.store(false, std::memory_order_relaxed);
    }
  }
  return finite.load();
}

}  // namespace gradguard

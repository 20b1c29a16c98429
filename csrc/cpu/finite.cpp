#include <atomic>
#include <cstring>

#include "cpu/parallel.h"
#include "maths/words.h"

namespace gradguard {
namespace {

constexpr std::size_t kChunkBytes = 128 * 1024;
constexpr Count kBytesWorthAThread = 256 * 1024;
constexpr int kStreams = 4;

template <typename Words>
GRADGUARD_INLINE auto non_finite_at(const char* address, const Format& format) {
  Words words;
  std::memcpy(&words, address, sizeof(Words));
  return non_finite(words, format);
}

template <typename Word>
bool words_finite(const Span span) {
  const auto* data = static_cast<const char*>(span.data);
  const std::size_t bytes = span.words * sizeof(Word);
  // One core reads several distant streams faster than one: the hardware prefetches each of them.
  const std::size_t stream = bytes / (kStreams * kPackBytes) * kPackBytes;
  decltype(non_finite(Pack<Word>{}, span.format)) found{};
  for (std::size_t at = 0; at < stream; at += kPackBytes) {
    GRADGUARD_UNROLL
    for (int i = 0; i < kStreams; ++i) found |= non_finite_at<Pack<Word>>(data + i * stream + at, span.format);
  }
  bool found_in_tail = false;
  for (std::size_t at = kStreams * stream; at < bytes; at += sizeof(Word)) {
    found_in_tail |= non_finite_at<Word>(data + at, span.format);
  }
  return !found_in_tail && !any_lane(found);
}

bool span_finite(const Span& span) {
  return with_word(span.format.bytes, [&](auto word) { return words_finite<decltype(word)>(span); });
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

bool all_finite(const std::vector<Span>& spans, const Launch& launch) {
  Count bytes = 0;
  for (const Span& span : spans) bytes += span.words * span.format.bytes;
  const int workers = workers_for(bytes, kBytesWorthAThread, launch);
  if (workers == 1) return std::all_of(spans.begin(), spans.end(), span_finite);

  const std::vector<Span> chunks = in_chunks(spans);
  std::atomic<bool> finite{true};
  // Dealt out in turn, since a model's small tensors tend to sit together.
  in_parallel(workers, workers, [&](int worker, Count, Count) {
    for (std::size_t i = worker; i < chunks.size() && finite.load(std::memory_order_relaxed); i += workers) {
      if (!span_finite(chunks[i])) finite.store(false, std::memory_order_relaxed);
    }
  });
  return finite.load();
}

}  // namespace gradguard

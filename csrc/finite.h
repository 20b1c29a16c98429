#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace gradguard {

// A float format, by its bits: a word is non-finite when (word & mask) == pattern.
// A sum or a norm would not do as the test, since both overflow on finite data.
struct Format {
  int bytes;
  std::uint64_t mask;
  std::uint64_t pattern;
};

struct Span {
  const void* data;
  std::size_t words;
  Format format;
};

bool all_finite_cpu(const std::vector<Span>& spans, int threads);

}  // namespace gradguard

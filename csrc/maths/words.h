// Values seen as bits.
#pragma once

#include "kernels.h"
#include "maths/lanes.h"

namespace gradguard {

// Calls body(Word{}) with the unsigned type of that many bytes.
template <typename Body>
auto with_word(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(std::uint8_t{});
    case 2: return body(std::uint16_t{});
    case 4: return body(std::uint32_t{});
    default: return body(std::uint64_t{});
  }
}

template <typename Words>
GRADGUARD_INLINE auto non_finite(Words words, const Format& format) {
  return (words & Lane<Words>(format.mask)) == Lane<Words>(format.pattern);
}

// All ones or all zeros. A branch would be mispredicted on every other element of a random mask.
template <typename Word>
GRADGUARD_INLINE Word mask_of(std::uint8_t condition) {
  return static_cast<Word>(Word{0} - Word{condition != 0});
}

template <typename Word>
GRADGUARD_INLINE Word blended(Word mask, Word on_true, Word on_false) {
  return static_cast<Word>((on_true & mask) | (on_false & ~mask));
}

}  // namespace gradguard

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "maths/words.h"

namespace gradguard {
namespace {

constexpr Count kElementsWorthAThread = 32 * 1024;

// Calls body(read), where read(i) is the operand's word i. Each kind gets its own loop, so that both vectorise.
template <typename Word, typename Body>
void with_reader(Operand operand, Body body) {
  const auto* words = static_cast<const Word*>(operand.data);
  if (operand.step != 0) return body([words](Count i) { return words[i]; });
  body([word = *words](Count) { return word; });
}

template <typename Word, typename ReadTrue, typename ReadFalse>
void select_range(const std::uint8_t* condition, ReadTrue on_true, ReadFalse on_false, Word* __restrict result,
                  Count begin, Count end) {
  for (Count i = begin; i < end; ++i) result[i] = blended(mask_of<Word>(condition[i]), on_true(i), on_false(i));
}

template <typename Word, typename Read>
void split_range(const std::uint8_t* condition, Read source, Word* __restrict on_true, Word* __restrict on_false,
                 Count begin, Count end) {
  for (Count i = begin; i < end; ++i) {
    const Word mask = mask_of<Word>(condition[i]), word = source(i);
    on_true[i] = blended(mask, word, Word{0});
    on_false[i] = blended(mask, Word{0}, word);
  }
}

}  // namespace

void select(const std::uint8_t* condition, Operand on_true, Operand on_false, void* result, Count count, int width,
            const Launch& launch) {
  prefer_huge_pages(result, count * width);
  in_parallel(count, workers_for(count, kElementsWorthAThread, launch), [&](int, Count begin, Count end) {
    with_word(width, [&](auto word) {
      using Word = decltype(word);
      with_reader<Word>(on_true, [&](auto read_true) {
        with_reader<Word>(on_false, [&](auto read_false) {
          select_range(condition, read_true, read_false, static_cast<Word*>(result), begin, end);
        });
      });
    });
  });
}

void split(const std::uint8_t* condition, Operand source, void* on_true, void* on_false, Count count, int width,
           const Launch& launch) {
  prefer_huge_pages(on_true, count * width);
  prefer_huge_pages(on_false, count * width);
  in_parallel(count, workers_for(count, kElementsWorthAThread, launch), [&](int, Count begin, Count end) {
    with_word(width, [&](auto word) {
      using Word = decltype(word);
      with_reader<Word>(source, [&](auto read) {
        split_range(condition, read, static_cast<Word*>(on_true), static_cast<Word*>(on_false), begin, end);
      });
    });
  });
}

}  // namespace gradguard

#pragma once

#include <cstdint>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace gradguard {

// A large result is often fresh from the operating system, and faulting it in 4 KiB at a time takes longer than the
// kernel that fills it. NumPy gives the same hint for its arrays.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Count bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (data == nullptr || bytes < Count(2 * kHugePage)) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1), end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Not zeroed, unlike a vector.
template <typename T>
std::unique_ptr<T[]> scratch(Count count) {
  std::unique_ptr<T[]> values(new T[count]);
  prefer_huge_pages(values.get(), count * sizeof(T));
  return values;
}

}  // namespace gradguard

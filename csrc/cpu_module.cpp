// Tensors arrive as raw addresses, so the Python side checks dtype, device and strides, and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "finite.h"

namespace nb = nanobind;

namespace {

using FormatBits = std::tuple<int, std::uint64_t, std::uint64_t>;
using SpanBits = std::tuple<std::uintptr_t, std::size_t, FormatBits>;

bool all_finite(const std::vector<SpanBits>& described, int threads) {
  std::vector<gradguard::Span> spans;
  spans.reserve(described.size());
  for (const auto& [address, bytes, format] : described) {
    const auto [width, mask, pattern] = format;
    if (width != 1 && width != 2 && width != 4 && width != 8) throw nb::value_error("a word has 1, 2, 4 or 8 bytes");
    spans.push_back({reinterpret_cast<const void*>(address), bytes / width, {width, mask, pattern}});
  }
  nb::gil_scoped_release unlocked;
  return gradguard::all_finite_cpu(spans, threads);
}

}  // namespace

NB_MODULE(_cpu, module) {
  module.def("all_finite", &all_finite, nb::arg("spans"), nb::arg("threads"),
             "Scan (address, bytes, (word bytes, mask, pattern)) spans for NaN and infinity.");
}

#pragma once

#include <algorithm>
#include <exception>

#include "kernels.h"

namespace gradguard {

inline Count divided_up(Count count, Count divisor) { return (count + divisor - 1) / divisor; }

// `grain` is the least work that repays waking a thread.
inline int workers_for(Count work, Count grain, const Launch& launch) {
  return static_cast<int>(std::clamp<Count>(work / grain, 1, launch.threads));
}

// Calls body(worker, begin, end) on equal shares of [0, count). The shares depend on `workers` alone, so sums repeat.
template <typename Body>
void in_parallel(Count count, int workers, const Body& body) {
  if (count < workers) workers = static_cast<int>(count);
  if (workers <= 1) {
    if (count > 0) body(0, Count{0}, count);
    return;
  }
  std::exception_ptr failure;  // one that left the parallel region would abort the process
#pragma omp parallel for num_threads(workers) schedule(static)
  for (int worker = 0; worker < workers; ++worker) {
    try {
      body(worker, count * worker / workers, count * (worker + 1) / workers);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Cuts [first, last) of a batch of rows, each `length` long, into body(row, begin, end) for each row that it meets.
template <typename Body>
void each_run(Count first, Count last, Count length, const Body& body) {
  for (Count row = first / length; row * length < last; ++row) {
    body(row, std::max<Count>(first - row * length, 0), std::min(last - row * length, length));
  }
}

}  // namespace gradguard

// A fresh large array spends most of its first write in page faults; huge pages need far fewer.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "kernels.h"

namespace anypad {

// The size from which NumPy asks for huge pages. PyTorch and XLA never ask.
constexpr Index kHugeBytes = 4 << 20;

inline void advise_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugeBytes) return;
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t page = sysconf(_SC_PAGESIZE), begin = (first + page - 1) / page * page;
  madvise(reinterpret_cast<void*>(begin), first + bytes - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace anypad

// Where an array's cells lie in memory. _layout.py is the definition, and a test holds this to it.
#pragma once

#include <cstdlib>
#include <numeric>

#include "buffer.h"

namespace anypad {

inline void dense_strides(int rank, const Index* shape, const int* order, Index item,
                          Index* strides) {
  for (int i = rank - 1; i >= 0; --i) {
    strides[order[i]] = item;
    item = checked_product(item, shape[order[i]]);
  }
}

// The axes from outermost to innermost.
inline void stride_order(int rank, const Index* shape, const Index* strides, Index item,
                         int* order) {
  enum Usual { kC, kFortran, kChannelsLast };
  const auto arrange = [&](Usual usual) {
    std::iota(order, order + rank, 0);
    if (usual == kFortran) std::reverse(order, order + rank);
    if (usual == kChannelsLast) std::rotate(order + 1, order + 2, order + rank);
  };
  const bool has_channels = rank == 4 || rank == 5;
  for (const Usual usual : {kC, kChannelsLast}) {
    if (!has_channels) break;
    Index dense[5];
    arrange(usual);
    dense_strides(rank, shape, order, item, dense);
    if (std::equal(dense, dense + rank, strides)) return;
  }
  int placed[kMaxRank];
  const auto is_placed = [&](int axis) { return shape[axis] > 1 && strides[axis] != 0; };
  const auto is_outer = [&](int a, int b) { return std::abs(strides[a]) > std::abs(strides[b]); };
  for (const Usual usual : {kC, kFortran, kChannelsLast}) {
    if (usual == kChannelsLast && !has_channels) break;
    arrange(usual);
    int* const end = std::copy_if(order, order + rank, placed, is_placed);
    if (std::is_sorted(placed, end, is_outer)) return;
  }
  arrange(kC);
  std::stable_sort(placed, std::copy_if(order, order + rank, placed, is_placed), is_outer);
  for (int axis = 0, next = 0; axis < rank; ++axis) {
    if (is_placed(axis)) order[axis] = placed[next++];
  }
}

// These two may be true of arrays that only interleave.
inline bool may_overlap(const Buffer& a, const Buffer& b) {
  const auto at = [](const Buffer& array, Index offset) {
    return reinterpret_cast<std::uintptr_t>(array.data({})) + offset;
  };
  return at(a, a.extent().low) < at(b, b.extent().high) &&
         at(b, b.extent().low) < at(a, a.extent().high);
}

inline bool may_overlap_itself(const Buffer& array, const int* order) {
  Index reach = array.item;
  for (int i = array.rank - 1; i >= 0; --i) {
    const Index size = array.shape[order[i]], stride = std::abs(array.strides[order[i]]);
    if (size > 1 && stride < reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

}  // namespace anypad

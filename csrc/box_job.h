// A box whose modes only copy, as one copy or one adjoint sum. Those that repeat are kept, since
// their shuffle recipes take long to compile.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "adjoint_sum.h"
#include "box.h"
#include "buffer.h"
#include "copy.h"

namespace anypad {

constexpr size_t kMaxRuns = 2;
constexpr int kNoSums = -1;  // In place of a `Float`.

// A run of depths on an axis of any size.
struct GrowingRun {
  Run on_empty_axis;
  Index source_per_cell, length_per_cell;

  Run on(Index size) const {
    const auto [source, step, length] = on_empty_axis;
    return {source + source_per_cell * size, step, length + length_per_cell * size};
  }
};

// A mode that copies.
struct Cycle {
  nanobind::object mode;
  Index shortest_axis;
  std::vector<GrowingRun> runs;
};

// A box whose modes have been looked up. A side with no cycle holds the fill.
struct CopiedBox : Box {
  const Cycle* cycles[kMaxBoxRank][2] = {};
  nanobind::object fill;  // Null for zeros.

  bool only_fills() const {
    return std::none_of(cycles, cycles + rank, [](auto& both) { return both[0] || both[1]; });
  }
};

struct BoxJob {
  // `fill` is one item. `find_team` gives the threads of a large job.
  void run(const Buffer& given, const Buffer& target, std::string_view fill,
           nanobind::handle find_team) const;

  std::shared_ptr<const Copy> copy;
  std::shared_ptr<const AdjointSum> sum;
  Index offset = 0, rows_before_tables = 0;
};

// The caller holds the GIL, which guards the cache.
class BoxJobs {
 public:
  BoxJobs(const Kernels& kernels, Index rows_before_tables, Index long_sum)
      : kernels_(kernels), rows_before_tables_(rows_before_tables), long_sum_(long_sum) {}

  // The job that writes `target`, whose axes lie in `order`. A `format` makes it the adjoint.
  BoxJob find(const CopiedBox&, const Buffer& given, const Buffer& target, const int* order,
              Index item, int format);

 private:
  static constexpr size_t kMaxKept = 256, kMaxSeen = 128;

  BoxJob make(const CopiedBox&, const Buffer& given, const Buffer& target, const int* order,
              Index item, int format) const;
  bool is_repeated(size_t hash);

  const Kernels& kernels_;
  const Index rows_before_tables_, long_sum_;
  std::unordered_map<std::string, BoxJob> kept_;
  std::string key_;
  size_t seen_[kMaxSeen] = {}, misses_ = 0;
};

}  // namespace anypad

// One step, as a program holds it: a box, and a view of each buffer that the step touches.
#pragma once

#include "geometry.h"

namespace anypad {

// In the order of _engines/native/programs.py. The first view is always the one that is written.
enum class Kind {
  kCopy,         // target, source, and the fill if a segment needs one
  kAdjointSum,   // sums, gradient. The parameter is 1 if the sums are long.
  kWeightedSum,  // target, then cells and weights for each term
  kRamp,         // target, edge, distance from the edge, end. The parameter is the width.
  kMean,         // target, which has a stride of 0 along `axis`, and source
  kAffine,       // target, crossings, cells, factor, any fill. The parameter is 1 to conjugate.
  // It writes nothing. The other steps run once per cell of its box, and its views move their
  // buffers.
  kSlices,
};

// Position i of the box is cell `first + i` of `size`, unless segments say otherwise.
struct ViewAxis {
  Index stride, size, first;
  std::vector<Segment> segments;
};

struct View {
  int buffer;
  Index offset;
  std::vector<ViewAxis> axes;
};

struct Step {
  Kind kind;
  bool joins;  // True if its box equals that of the step before it, except on the `axis` of each.
  int axis;    // The axis that its border lies on, or -1.
  Index parameter;             // `Kind` says what it means.
  std::vector<Index> lengths;  // From outermost to innermost.
  std::vector<View> views;
};

// The bytes of each buffer that a program touches. They are checked before anything is written.
class Needs {
 public:
  struct Need {
    Extent extent;
    bool is_used = false, is_written = false;
  };

  void add(int buffer, Index offset, Extent extent, bool is_written) {
    if (size_t(buffer) >= all.size()) all.resize(buffer + 1);
    Need& need = all[buffer];
    const Index low = extent.low + offset, high = extent.high + offset;
    need.extent.low = need.is_used ? std::min(need.extent.low, low) : low;
    need.extent.high = need.is_used ? std::max(need.extent.high, high) : high;
    need.is_used = true;
    need.is_written |= is_written;
  }

  std::vector<Need> all;
};

}  // namespace anypad

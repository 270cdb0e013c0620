// Carries out the tiles of a correlation on one thread.
//
// It copies the tile's part of the extension to scratch memory, a band of rows at a time, just
// ahead of the windows that read it. So the sums meet no edge, and all taps lie at fixed offsets. A
// ring holds the planes that one window spans. Dilated planes and rows are taken in phases, within
// which they are not dilated. A separable filter sums each plane before it enters the ring.
#pragma once

#include "correlation.h"

namespace anypad {

class TileWorker {
 public:
  // The gradient of one weight, over this worker's tiles.
  struct Sum {
    Index index;
    double total;
  };

  TileWorker(const Correlation& correlation, const Extension& extension, char* const* buffers,
             Goal goal);
  void run(Index task);
  void report(Sum* sums) const;  // One for each tap.

 private:
  bool find_tile(Index task);
  void list_columns();
  void add_tap(std::vector<Column>& columns, Index plane, Index offset, double weight) const;
  double weight(Index index) const;
  void read_band(Index plane, Range rows);
  void write_band(Index plane, Range rows);
  void add_imaginary(Windows real) const;
  Windows windows(const std::vector<Column>& columns, const char* const* planes, char* result,
                  Index rows, Index cells) const;
  char* scratch(Index plane) const { return scratch_ + lead_ + plane * correlation_.plane_bytes_; }
  char* ring(Index number, Index plane) const;

  const Correlation& correlation_;
  const std::vector<FilterAxis>& axes_;
  const Extension& extension_;
  char* const* const buffers_;
  const Goal goal_;
  const int z_, y_, x_;
  std::vector<char> own_scratch_;
  char* scratch_;
  Index lead_ = 0;

  std::vector<Line> tile_;  // On each axis, where its windows start.
  char* result_ = nullptr;
  std::vector<Index> positions_;
  std::vector<const char*> planes_;

  bool has_columns_ = false;
  std::vector<Column> columns_, imaginary_;
  std::vector<Column> down_, across_;  // A separable filter's taps along the rows and the cells.
  std::vector<Index> indices_;         // Of each tap's weight.
  std::vector<double> totals_;
};

}  // namespace anypad

// The leaf loops of the steps that compute: weighted sums, ramps, means and affine maps. Only
// kernels.cpp includes this, once for each instruction set.
#pragma once

#include <math.h>

#include "vector.h"

namespace anypad {
namespace {

char* start(const Plane& plane, int view, Index line) {
  return plane.at[view] + line * plane.lines->strides[view];
}

template <class T>
T get(const Plane& plane, int view, Index line, Index cell) {
  return load<T>(start(plane, view, line) + cell * plane.cells->strides[view]);
}

// The general weighted sum of one line, for any number of terms and any weights.
template <class T>
void add_any_terms(const Plane& plane, Index line) {
  for (Index i = 0; i < plane.cells->count; ++i) {
    T sum = T(-0.0);
    for (int view = 1; view < plane.views; view += 2) {
      const T weight = get<T>(plane, view + 1, line, i);  // A zero must not turn infinity into NaN.
      sum += weight == 0 ? T(0) : weight * get<T>(plane, view, line, i);
    }
    store<T>(start(plane, 0, line) + i * plane.cells->strides[0], sum);
  }
}

// A weighted sum of kTerms terms whose weights are constant along a line, and perhaps one more term
// that is wholly constant there. This is the usual case, since a line runs across the border.
template <class T, int kTerms>
void add_terms(const Plane& plane) {
  const Index count = plane.cells->count, to_stride = plane.cells->strides[0];
  Index strides[kTerms];
  bool is_dense = to_stride == sizeof(T);
  for (int t = 0; t < kTerms; ++t) {
    strides[t] = plane.cells->strides[1 + 2 * t];
    is_dense &= strides[t] == sizeof(T);
  }
  for (Index line = 0; line < plane.lines->count; ++line) {
    const char* from[kTerms];
    T weights[kTerms], constant = T(-0.0);  // Adding it changes nothing, not even a zero's sign.
    bool has_zero = false;
    for (int t = 0; t < kTerms; ++t) {
      from[t] = start(plane, 1 + 2 * t, line);
      weights[t] = get<T>(plane, 2 + 2 * t, line, 0);
      has_zero |= weights[t] == 0;
    }
    if (plane.views > 1 + 2 * kTerms) {
      const T weight = get<T>(plane, 2 + 2 * kTerms, line, 0);
      constant = weight == 0 ? T(0) : weight * get<T>(plane, 1 + 2 * kTerms, line, 0);
    }
    const auto loop = [&, to = start(plane, 0, line)](Index stride, auto stride_of) {
      for (Index i = 0; i < count; ++i) {
        T sum = weights[0] * load<T>(from[0] + i * stride_of(0));
        for (int t = 1; t < kTerms; ++t) sum += weights[t] * load<T>(from[t] + i * stride_of(t));
        store<T>(to + i * stride, sum + constant);
      }
    };
    if (has_zero) {
      add_any_terms<T>(plane, line);
    } else if (is_dense) {
      loop(sizeof(T), [](int) { return Index{sizeof(T)}; });  // It vectorises.
    } else {
      loop(to_stride, [&](int t) { return strides[t]; });
    }
  }
}

template <class T>
void weighted_sum(const Plane& plane) {
  const Index* strides = plane.cells->strides;
  int terms = plane.views / 2;
  bool is_steady = true;
  for (int t = 0; t < terms; ++t) is_steady &= strides[2 + 2 * t] == 0;
  if (terms > 1 && strides[2 * terms - 1] == 0) --terms;
  if (is_steady && terms == 1) return add_terms<T, 1>(plane);
  if (is_steady && terms == 2) return add_terms<T, 2>(plane);
  if (is_steady && terms == 3) return add_terms<T, 3>(plane);
  if (is_steady && terms == 4) return add_terms<T, 4>(plane);
  if (is_steady && terms == 5) return add_terms<T, 5>(plane);
  for (Index line = 0; line < plane.lines->count; ++line) add_any_terms<T>(plane, line);
}

template <class T>
void ramp(const Plane& plane, const double width) {
  const auto cell = [width](double edge, double k, double end) {
    return T((width - k) * ((edge - end) / width) + end);
  };
  const Index count = plane.cells->count;
  const Index* strides = plane.cells->strides;
  for (Index line = 0; line < plane.lines->count; ++line) {
    char* const to = start(plane, 0, line);
    const auto read = [&](int view, Index i) { return get<T>(plane, view, line, i); };
    const auto loop = [=, from = start(plane, 1, line), k = read(2, 0), end = read(3, 0)](
                          Index out, Index in) {
      for (Index i = 0; i < count; ++i) store(to + i * out, cell(load<T>(from + i * in), k, end));
    };
    if (strides[2] != 0 || strides[3] != 0) {
      for (Index i = 0; i < count; ++i)
        store(to + i * strides[0], cell(read(1, i), read(2, i), read(3, i)));
    } else if (strides[0] == sizeof(T) && strides[1] == sizeof(T)) {
      loop(sizeof(T), sizeof(T));
    } else {
      loop(strides[0], strides[1]);
    }
  }
}

// The mean of each line. It adds eight items at a time in their own type, and accumulates those
// sums in float64, so that long lines lose no precision.
template <class T>
void mean(const Stream& stream, const Index stride, const Index depth) {
  const char* const from = stream.from;
  char* const to = stream.to;
  const Index from_stride = stream.from_stride, to_stride = stream.to_stride, count = stream.count;
  const auto item = [](const char* at) { return load<T>(at); };
  const auto eight = [item](const char* at, const Index step) {
    const auto two = [=](Index i) { return item(at + i * step) + item(at + (i + 1) * step); };
    return double(two(0) + two(2) + (two(4) + two(6)));
  };
  const auto finish = [depth](char* at, double sum) { store(at, T(sum / double(depth))); };
  constexpr Index kItem = sizeof(T), kLanes = 16, kTile = 1024;
  if (stride == kItem && depth >= kLanes) {  // Each line is a row: vectors run along it.
    for (Index line = 0; line < count; ++line) {
      const char* row = from + line * from_stride;
      double sums[kLanes] = {};
      Index i = 0;
      const auto add = [&](const Index items, auto read) {
        for (; i + items <= depth; i += items) {
#pragma GCC unroll 1  // GCC vectorises this loop, but not what it unrolls to.
          for (Index lane = 0; lane < kLanes; ++lane) sums[lane] += read(row + (i + lane) * kItem);
        }
      };
      add(8 * kLanes, [&](const char* at) { return eight(at, kLanes * kItem); });
      add(kLanes, item);
      const auto four = [&](Index k) {
        return sums[k] + sums[k + 4] + (sums[k + 8] + sums[k + 12]);
      };
      double sum = four(0) + four(1) + (four(2) + four(3));
      for (; i < depth; ++i) sum += item(row + i * kItem);
      finish(to + line * to_stride, sum);
    }
    return;
  }
  for (Index first = 0; first < count; first += kTile) {  // Vectors run across a tile of lines.
    const Index lines = count - first < kTile ? count - first : kTile;
    double sums[kTile];
    for (Index line = 0; line < lines; ++line) sums[line] = 0;
    const auto add_rows = [&](const char* row, const Index step) {
      Index i = 0;
      for (; i + 8 <= depth; i += 8, row += 8 * stride) {
        for (Index line = 0; line < lines; ++line) sums[line] += eight(row + line * step, stride);
      }
      for (; i < depth; ++i, row += stride) {
        for (Index line = 0; line < lines; ++line) sums[line] += item(row + line * step);
      }
    };
    if (from_stride == kItem) {
      add_rows(from + first * kItem, kItem);  // With a constant stride, it vectorises.
    } else {
      add_rows(from + first * from_stride, from_stride);
    }
    for (Index line = 0; line < lines; ++line) finish(to + (first + line) * to_stride, sums[line]);
  }
}

// Used instead of std::complex, whose inline code the linker would share between instruction sets.
template <class T>
struct Complex {
  T real, imag = 0;
  Complex operator+(Complex z) const { return {real + z.real, imag + z.imag}; }
  Complex operator*(Complex z) const {
    return {real * z.real - imag * z.imag, real * z.imag + imag * z.real};
  }
};
using Wide = Complex<double>;

template <class T>
Wide widen(T x) {
  return {x};
}
template <class T>
Wide widen(Complex<T> z) {
  return {z.real, z.imag};
}
template <class T>
void narrow(Wide z, T& x) {
  x = T(z.real);
}
template <class T>
void narrow(Wide z, Complex<T>& x) {
  x = {T(z.real), T(z.imag)};
}

// Finds `power` and `share` such that `u -> factor * u + fill`, applied `times` times, is
// `power * u + share * fill`. It uses repeated squaring. A negative `times` inverts the map.
template <class N>
void repeat_map(Wide factor, Index times, N& power, N& share) {
  Wide step{1};
  if (times == 1) {
    narrow(factor, power);
    narrow(step, share);
    return;
  }
  if (times < 0) {
    const double size = factor.imag == 0 ? factor.real : hypot(factor.real, factor.imag);
    factor = {factor.real / size / size, -factor.imag / size / size};
    step = Wide{-1} * factor;
    times = -times;
  }
  Wide product{1}, sum{0};
  for (; times > 0; times /= 2) {
    if (times % 2) {
      product = product * factor;
      sum = sum * factor + step;
    }
    step = step * factor + step;
    factor = factor * factor;
  }
  narrow(product, power);
  narrow(sum, share);
}

template <class N>
void affine(const Plane& plane, const bool conjugates) {
  const Index count = plane.cells->count;
  const Index* strides = plane.cells->strides;
  // How many consecutive cells share one map.
  const Index stretch = strides[1] == 0 && strides[3] == 0 ? count : 1;
  const bool is_dense = strides[0] == sizeof(N) && strides[2] == sizeof(N);
  for (Index line = 0; line < plane.lines->count; ++line) {
    char* const to = start(plane, 0, line);
    const char* const from = start(plane, 2, line);
    for (Index first = 0; first < count; first += stretch) {
      Wide factor = widen(get<N>(plane, 3, line, first));
      if (conjugates) factor.imag = -factor.imag;
      const double times = widen(get<N>(plane, 1, line, first)).real;
      N power, share;
      repeat_map(factor, times > -1e9 && times < 1e9 ? Index(times) : 0, power, share);
      const auto loop = [=](Index out, Index in, auto add_fill) {
        for (Index i = first; i < first + stretch; ++i)
          store<N>(to + i * out, add_fill(load<N>(from + i * in) * power, i));
      };
      const auto either_loop = [&](auto add_fill) {  // The dense loop vectorises.
        if (is_dense) return loop(sizeof(N), sizeof(N), add_fill);
        loop(strides[0], strides[2], add_fill);
      };
      if (plane.views == 4) {
        either_loop([](N cell, Index) { return cell; });
      } else if (strides[4] == 0) {
        either_loop(
            [fill = get<N>(plane, 4, line, 0) * share](N cell, Index) { return cell + fill; });
      } else {
        loop(strides[0], strides[2],
             [share, fill = start(plane, 4, line), stride = strides[4]](N cell, Index i) {
               return cell + load<N>(fill + i * stride) * share;
             });
      }
    }
  }
}

template <class T>
constexpr BorderKernels border_kernels{
    weighted_sum<T>, ramp<T>, mean<T>, {affine<T>, affine<Complex<T>>}};

}  // namespace
}  // namespace anypad

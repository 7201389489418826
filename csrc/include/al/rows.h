// Arrays of any rank and strides, seen as rows. N operands share a shape, and each has its own strides.
#pragma once

#include <al/divisor.h>
#include <al/kernel.h>

namespace al {

constexpr int kRowAxes = 3;  // leading axes that one launch can index, after merging

template <int N>
struct Rows {
  struct Operand {
    char* data;  // null for an absent operand
    // Bytes to add for each step along an axis, innermost first, beyond what running through the inner axes has added.
    i64 jump[kRowAxes];
    i64 step;  // elements between neighbours in a row
  };
  Operand operand[N];
  Divisor inner[kRowAxes - 1];  // by the number of rows inside each outer axis
  u32 count;
};

#ifdef AL_KERNEL_PASS

// How many bytes into an operand a row starts.
template <int N>
AL_DEVICE i64 row_offset(const Rows<N>& rows, int operand, u32 row) {
  const i64* jump = rows.operand[operand].jump;
  return row * jump[0] + rows.inner[0].divide(row) * jump[1] + rows.inner[1].divide(row) * jump[2];
}

template <int N>
AL_DEVICE char* locate(const Rows<N>& rows, int operand, u32 row) {
  return rows.operand[operand].data + row_offset(rows, operand, row);
}

#else

struct Strided {
  const void* data;
  const i64* strides;  // elements
  int element_bytes;
  int alignment = 0;  // bytes that its rows must start at for the arrays to count as dense; 0 if its layout is free
};

// Cuts N arrays into as few launches as their layout allows: one, unless more than kRowAxes leading axes resist
// merging or there are more rows than a grid can hold.
template <int N>
class RowSplitter {
 public:
  static constexpr int kMaxRank = 64;

  template <int Given>
  RowSplitter(i64 rank, const i64* shape, const Strided (&arrays)[Given]) {
    static_assert(Given >= N);
    for (int i = 0; i < N; ++i) {
      auto& operand = whole_.operand[i];
      operand.data = static_cast<char*>(const_cast<void*>(arrays[i].data));
      operand.step = operand.data && shape[rank - 1] > 1 ? arrays[i].strides[rank - 1] : 1;
      if (const int alignment = arrays[i].alignment) {
        dense_ &= operand.step == 1 && (reinterpret_cast<u64>(operand.data) & (alignment - 1)) == 0;
      }
    }
    for (i64 from = rank - 2; from >= 0; --from) {
      rows_ *= shape[from];
      if (shape[from] == 1) continue;
      Axis& axis = axes_[depth_];
      axis.extent = shape[from];
      bool merges = depth_ > 0;
      for (int i = 0; i < N; ++i) {
        axis.stride[i] = arrays[i].data ? arrays[i].strides[from] * arrays[i].element_bytes : 0;
        if (arrays[i].alignment) dense_ &= (axis.stride[i] & (arrays[i].alignment - 1)) == 0;
        merges = merges && axis.stride[i] == axes_[depth_ - 1].stride[i] * axes_[depth_ - 1].extent;
      }
      if (merges) {
        axes_[depth_ - 1].extent *= axis.extent;
      } else {
        ++depth_;
      }
    }
    if (depth_ == 0) axes_[depth_++] = {1, {}};
  }

  i64 rows() const { return rows_; }

  // Whether every row is contiguous and aligned, in the arrays that state an alignment.
  bool dense() const { return dense_; }

  // Calls launch(rows, index of its first row) for pieces of at most `most` rows, until one fails.
  template <class Launch>
  al_status for_each(i64 most, Launch launch) const {
    int top = 0;    // the outermost axis within a piece, and the only one that is cut
    i64 below = 1;  // rows for each of its indices
    while (top + 1 < min(depth_, kRowAxes) && below * axes_[top].extent <= most) below *= axes_[top++].extent;
    Rows<N> piece = whole_;
    i64 inside = 1;
    for (int axis = 0; axis <= top; inside *= axes_[axis++].extent) {
      if (axis) piece.inner[axis - 1] = Divisor::of(inside);
      for (int i = 0; i < N; ++i) {
        piece.operand[i].jump[axis] =
            axes_[axis].stride[i] - (axis ? axes_[axis - 1].stride[i] * axes_[axis - 1].extent : 0);
      }
    }
    for (i64 first = 0; first < rows_;) {
      i64 rest = first / below;
      const i64 taken = min(axes_[top].extent - rest % axes_[top].extent, most / below);
      for (int i = 0; i < N; ++i) piece.operand[i].data = whole_.operand[i].data;
      for (int axis = top; rest; rest /= axes_[axis++].extent) {
        for (int i = 0; i < N; ++i) piece.operand[i].data += rest % axes_[axis].extent * axes_[axis].stride[i];
      }
      piece.count = taken * below;
      if (const al_status status = launch(piece, first)) return status;
      first += piece.count;
    }
    return AL_OK;
  }

 private:
  struct Axis {
    i64 extent;
    i64 stride[N];
  };
  Rows<N> whole_ = {};
  Axis axes_[kMaxRank];  // innermost first
  int depth_ = 0;
  i64 rows_ = 1;
  bool dense_ = true;
};

#endif

}  // namespace al

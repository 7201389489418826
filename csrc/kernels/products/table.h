// A strided matrix whose type is one of two, chosen at run time.
#pragma once

#include <al/kernel.h>

namespace products {

using al::i64;

// A matrix of T, or of the wider type that the field's comment names.
struct Table {
  void* data;
  i64 row, column;  // strides
  bool wide;
};

#ifdef AL_KERNEL_PASS

// `count` columns, or N if that is fewer.
template <class T, int N>
AL_DEVICE al::Vec<float, N> read(const Table& table, i64 row, i64 column, int count) {
  const i64 at = row * table.row + column * table.column;
  return table.wide ? al::widen(al::load_any<N>(static_cast<const float*>(table.data) + at, table.column, count))
                    : al::widen(al::load_any<N>(static_cast<const T*>(table.data) + at, table.column, count));
}

template <class T>
AL_DEVICE float read(const Table& table, i64 row, i64 column) {
  return read<T, 1>(table, row, column, 1)[0];
}

template <class T, class Floats>
AL_DEVICE void write(const Table& table, i64 row, i64 column, int count, Floats values) {
  const i64 at = row * table.row + column * table.column;
  if (table.wide) {
    al::store_any(static_cast<float*>(table.data) + at, table.column, count, al::narrow<float>(values));
  } else {
    al::store_any(static_cast<T*>(table.data) + at, table.column, count, al::narrow<T>(values));
  }
}

#else

inline Table table(const void* data, const i64* strides, bool wide) {
  return {const_cast<void*>(data), data ? strides[0] : 0, data ? strides[1] : 0, wide};
}

// From row `first` on. A narrow element has `bytes`.
inline Table from_row(Table table, i64 first, int bytes = 2) {
  table.data = static_cast<char*>(table.data) + first * table.row * (table.wide ? 2 * bytes : bytes);
  return table;
}

#endif

}  // namespace products

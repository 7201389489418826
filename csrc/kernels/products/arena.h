// The caller's workspace. For launchers.
#pragma once

#include <al/target.h>

namespace products {

using al::i64;

// Hands out its parts. Each starts a cache line: a row that straddles two costs the TMA twice as
// much.
struct Arena {
  char* next;

  template <class Element>
  Element* take(i64 count) {
    next += -reinterpret_cast<al::u64>(next) % 128;
    Element* part = reinterpret_cast<Element*>(next);
    next += count * sizeof(Element);
    return part;
  }
};

inline bool holds(const void* workspace, i64 bytes, i64 needed) {
  return workspace && al::is_aligned(workspace) && bytes >= needed;
}

}  // namespace products

// Prints the schedule of the tile that it is compiled for, or with four arguments that of two buffers.
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

int main(int count, char** arguments) {
  using namespace gemm;
  const auto buffer = [&](int at) { return Buffer{atoi(arguments[at]), atoi(arguments[at + 1])}; };
  const Schedule schedule = count > 1 ? Schedule(buffer(1), buffer(3)) : kSchedule;
  for (const Buffer& each : schedule.buffers) printf("%d %d\n", each.fragments, each.per_read);
  const char* const names[] = {"multiply", "read", "read_next", "refill", "turn"};
  for (const Op* op = schedule.ops; op < schedule.ops + schedule.count; ++op) {
    const bool multiplies = op->kind == Op::kMultiply;
    printf("%s %d %d\n", names[op->kind], multiplies ? op->a : op->operand, multiplies ? op->b : op->first);
  }
}

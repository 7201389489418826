// The order of one step of the pipeline's loop, derived at compile time. docs/gemm.md explains it.
//
// A wave holds each operand once, as fragments, and the first half of them is sub-tile 0. It multiplies the quadrants
// (0, 0), (1, 0), (0, 1) and (1, 1). During the first it reads sub-tile 1, and during the last the next step's sub-tile
// 0.
#pragma once

namespace gemm {

struct Buffer {
  int fragments;
  int per_read;  // neighbouring fragments that one read of LDS fills

  constexpr int half() const { return fragments / 2; }
};

struct Op {
  enum Kind {
    kMultiply,
    kRead,      // of this step's operands
    kReadNext,  // of the next step's
    kRefill,    // in a stage's last step, the next stage goes to LDS and the one after it is asked for
    kTurn,      // and then the block meets, since the next step reads that stage
  } kind;
  int operand, first;  // of a read: 0 for the weight or 1 for x, and its first fragment
  int a, b;            // of a multiply: a fragment of each
};

class Schedule {
 public:
  constexpr Schedule(Buffer weight, Buffer x) : buffers{weight, x} {
    quadrant(0, 0, reads(kInSecond));
    ops[count++].kind = Op::kRefill;
    quadrant(1, 0, {});
    quadrant(0, 1, {});
    ops[count++].kind = Op::kTurn;
    quadrant(1, 1, reads(kEarly));
    const Reads deferred = reads(kDeferred);
    for (int i = 0; i < deferred.count; ++i) ops[count++] = deferred.at[i];
  }

  Buffer buffers[2];
  Op ops[320] = {};
  int count = 0;

 private:
  enum Time { kInSecond, kEarly, kDeferred };

  struct Reads {
    Op at[32] = {};
    int count = 0;
  };

  // A read that starts in sub-tile 0 and reaches into sub-tile 1 would overwrite what the last quadrant multiplies.
  static constexpr Time time_of(Buffer buffer, int first) {
    if (first >= buffer.half()) return kInSecond;
    const bool spans = first + buffer.per_read > buffer.half();
    return spans ? kDeferred : kEarly;
  }

  // The weight's come first, since its sub-tile 1 is needed first.
  constexpr Reads reads(Time time) const {
    Reads found;
    for (int operand = 0; operand < 2; ++operand) {
      const Buffer buffer = buffers[operand];
      for (int first = 0; first < buffer.fragments; first += buffer.per_read) {
        if (time_of(buffer, first) != time) continue;
        found.at[found.count++] = {time == kInSecond ? Op::kRead : Op::kReadNext, operand, first, 0, 0};
      }
    }
    return found;
  }

  // The reads are spread over the first half of its multiplies, so that the rest hide their latency.
  constexpr void quadrant(int a_half, int b_half, const Reads& reads) {
    const int height = buffers[0].half(), multiplies = height * buffers[1].half(), span = (multiplies + 1) / 2;
    for (int i = 0, done = 0; i < multiplies; ++i) {
      while (done < reads.count && done * span < (i + 1) * reads.count) ops[count++] = reads.at[done++];
      ops[count++] = {Op::kMultiply, 0, 0, a_half * height + i % height, b_half * buffers[1].half() + i / height};
    }
  }
};

}  // namespace gemm

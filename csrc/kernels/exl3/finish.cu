// The steps after a product.
#define AL_RESIDENT_BLOCKS 2
#include "schedule.h"
#include "spans.h"

namespace exl3 {
namespace {

using Own = Span<kFinishLanes>;

// A span of a layer's outputs for one row. It is zeros for a row in no batch, and past the layer's width.
AL_DEVICE Own outputs_of(const Product& p, const Schedule& schedule, int side, int row, u32 span) {
  constexpr int kAtOnce = al::kGpu ? 8 : 1;
  const Note note = p.notes[side * p.rows + row];
  const bool exists = note.batch >= 0;
  const auto sharers = exists ? schedule.sharers(p, note.batch, side, span) : Schedule::Sharers{};
  const i64 first_scale = ((i64(note.expert) * p.layers.sides + side) * p.layers.output_spans() + span) * kSpan;
  al::Pack<f16, Own::N> scales[Own::kVectors];
  Own own;
  AL_NO_UNROLL
  for (int v = 0; v < Own::kVectors; ++v) {
    scales[v] = al::load<Own::N>(p.layers.svh + first_scale + Own::column(v));
    own.at[v] = exists ? al::widen(al::load<Own::N>(Schedule::sums(p, side * p.rows + row, span) + Own::column(v))) : Own::Floats{};
    AL_NO_UNROLL
    for (u32 begun = sharers.first; begun < sharers.end; begun += kAtOnce) {
      Own::Floats parts[kAtOnce];
      AL_EACH (i, kAtOnce)
        parts[i] = al::widen(al::load<Own::N>(Schedule::extra(p, al::min(begun + i, sharers.end - 1), note.place) + Own::column(v)));
      AL_EACH (i, kAtOnce) own.at[v] += parts[i] * float(begun + i < sharers.end);  // with a branch, the loads would not overlap
    }
  }
  own.transform();
  AL_NO_UNROLL
  for (int v = 0; v < Own::kVectors; ++v) {
    own.at[v] = own.at[v] * al::widen(scales[v]) * note.factor;
    if (p.layers.bias) own.at[v] += al::widen(al::load<Own::N>(p.layers.bias + first_scale + Own::column(v)));
    if (!exists) own.at[v] = Own::Floats{};
  }
  return own;
}

AL_DEVICE void finish(const FinishParams& p) {
  const Product& product = p.product;
  const u32 spans = product.layers.output_spans(), wanted = al::block_x() * (al::threads_x() / kFinishLanes) + u32(al::thread_x()) / kFinishLanes;
  const u32 span = al::min(wanted, spans - 1), row = al::block_y();
  const Schedule schedule(product);
  Own own;
  AL_NO_UNROLL
  for (int side = 0; side < product.layers.sides; ++side) {
    const Own next = outputs_of(product, schedule, side, row, span);
    for (int v = 0; v < Own::kVectors; ++v) own.at[v] = side ? experts::swiglu(own.at[v], next.at[v], p.activation) : next.at[v];
  }
  AL_NO_UNROLL
  for (int v = 0; wanted == span && v < Own::kVectors; ++v) {
    const int column = span * kSpan + Own::column(v), count = product.layers.outputs - column;
    if (p.bias.data) own.at[v] += read<Own::N>(p.bias, row, column, count);
    if (p.gate.data) own.at[v] *= read<1>(p.gate, row, 0, 1)[0];
    write(p.out, row, column, count, own.at[v]);
  }
}

// The lanes of a block take turns at a token's choices, and then those are added in a fixed order.
AL_DEVICE void combine(const CombineParams& p) {
  AL_SHARED Own shared[kFinishThreads];
  const int token = al::block_y(), top_k = p.choices.top_k, turns = al::threads_x() / kFinishLanes;
  const Schedule schedule(p.product);
  Own total = {};
  AL_NO_UNROLL
  for (int begun = 0; begun < top_k; begun += turns) {
    const int wanted = begun + u32(al::thread_x()) / kFinishLanes, choice = al::min(wanted, top_k - 1);
    const bool used = wanted == choice && experts::expert_of(p.choices, token, choice) >= 0;
    const float weight = read<1>(p.weights, token, choice, 1)[0];
    const Own own = outputs_of(p.product, schedule, 0, used ? p.places[token * top_k + choice] : 0, al::block_x());
    for (int v = 0; used && v < Own::kVectors; ++v) total.at[v] += own.at[v] * weight;
  }
  shared[al::thread_x()] = total;
  al::barrier();
  AL_NO_UNROLL
  for (int v = 0; al::thread_x() < kFinishLanes && v < Own::kVectors; ++v) {
    for (int turn = 1; turn < turns; ++turn) total.at[v] += shared[turn * kFinishLanes + al::thread_x()].at[v];
    const int column = al::block_x() * kSpan + Own::column(v);
    write(p.out, token, column, p.product.layers.outputs - column, total.at[v]);
  }
}

}  // namespace
}  // namespace exl3

// block_y() is the row. Two sides are a gate and an up, and pass through the activation.
AL_KERNEL(exl3_finish, p) {
  al::wait_for_inputs();
  exl3::finish(p);
}

// block_x() is the span, and block_y() the token.
AL_KERNEL(exl3_combine, p) {
  al::wait_for_inputs();
  exl3::combine(p);
}

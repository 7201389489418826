// The steps after a product. With AL_SHARED_TILES, many blocks shared each tile: then more lanes take a span, and load
// more parts at once.
#define AL_RESIDENT_BLOCKS (AL_SHARED_TILES ? 2 : 3)
#include "schedule.h"
#include "spans.h"

namespace exl3 {
namespace {

constexpr int kLanes = finish_lanes(AL_SHARED_TILES);
using Own = Span<kLanes, al::kGpu ? 4 : 8>;

// A span of a layer's outputs for one row, or zeros for a row in no batch. Only the sums need waiting for.
AL_DEVICE Own outputs_of(const Product& p, const Schedule& schedule, int side, int row, u32 span) {
  constexpr int kAtOnce = AL_SHARED_TILES ? 17 : 1;
  const Note note = al::load_early(p.notes + side * p.rows + row);
  const bool exists = note.batch >= 0;
  const auto sharers = exists && !p.whole_tiles ? schedule.sharers(p, note.batch, side, span) : Schedule::Sharers{};
  const i64 first_scale = ((i64(note.expert) * p.layers.sides + side) * p.layers.output_spans() + span) * kSpan;
  const auto floats = [](const float* from, int v)
                          AL_INLINE { return al::widen(al::load<Own::N>(from + Own::column(v))); };
  al::Pack<f16, Own::N> scales[Own::kVectors];
  Own::each([&](int v) AL_INLINE {
    scales[v] =
        al::load_early(reinterpret_cast<const al::Pack<f16, Own::N>*>(p.layers.svh + first_scale + Own::column(v)));
  });
  al::wait_for_inputs();
  Own own;
  Own::each([&](int v) AL_INLINE { own.at[v] = floats(Schedule::sums(p, side * p.rows + row, span), v); });
  AL_NO_UNROLL
  for (u32 begun = sharers.first; begun < sharers.end; begun += kAtOnce) {
    Own::each([&](int v) AL_INLINE {
      Own::Floats parts[kAtOnce];
      AL_EACH (i, kAtOnce) parts[i] = floats(Schedule::extra(p, al::min(begun + i, sharers.end - 1), note.place), v);
      AL_EACH (i, kAtOnce)
        own.at[v] += parts[i] * float(begun + i < sharers.end);  // with a branch, they would not overlap
    });
  }
  own.transform();
  Own::each([&](int v) AL_INLINE { own.at[v] = own.at[v] * al::widen(scales[v]) * note.factor; });
  if (p.layers.bias)
    Own::each([&](int v) AL_INLINE {
      own.at[v] += al::widen(al::load<Own::N>(p.layers.bias + first_scale + Own::column(v)));
    });
  return exists ? own : Own{};
}

// block_y() is the row. Two sides are a gate and an up, and pass through the activation.
AL_DEVICE void finish(const FinishParams& p) {
  const Product& product = p.product;
  const u32 wanted = (al::block_x() * u32(al::threads_x()) + al::thread_x()) / kLanes;
  const u32 span = al::min(wanted, product.layers.output_spans() - 1), row = al::block_y();
  const Schedule schedule(product);
  Own own = {};
  AL_NO_UNROLL
  for (int side = 0; side < product.layers.sides; ++side) {
    const Own next = outputs_of(product, schedule, side, row, span);
    if (side) Own::each([&](int v) AL_INLINE { own.at[v] = experts::swiglu(own.at[v], next.at[v], p.activation); });
    if (!side) own = next;
  }
  const Row out(p.out, row), bias(p.bias, row);
  const float gate = p.gate.data ? Row(p.gate, row).read<1>(0, 1)[0] : 1;
  Own::each([&](int v) AL_INLINE {
    const int column = wanted * kSpan + Own::column(v), count = product.layers.outputs - column;
    if (p.bias.data) own.at[v] += bias.read<Own::N>(column, count);
    out.write(column, count, own.at[v] * gate);
  });
}

// block_y() is the token. Sets of kTurnThreads take turns at its choices, and then those are added in a fixed order.
AL_DEVICE void combine(const CombineParams& p) {
  AL_SHARED Own::Floats shared[Own::kVectors][kFinishThreads];
  const int token = al::block_y(), top_k = p.choices.top_k, turns = u32(al::threads_x()) / kTurnThreads;
  const u32 wanted = (al::block_x() * kTurnThreads + u32(al::thread_x()) % kTurnThreads) / kLanes;
  const u32 span = al::min(wanted, p.product.layers.output_spans() - 1);
  const Schedule schedule(p.product);
  al::wait_for_inputs();
  Own total = {};
  AL_NO_UNROLL
  for (int begun = 0; begun < top_k; begun += turns) {
    const int own_choice = begun + u32(al::thread_x()) / kTurnThreads, choice = al::min(own_choice, top_k - 1);
    const int place = p.places[token * top_k + choice];
    const bool used = own_choice == choice && experts::expert_of(p.choices, token, choice) >= 0;
    const float weight = Row(p.weights, token).read<1>(choice, 1)[0];
    const Own own = outputs_of(p.product, schedule, 0, used ? place : 0, span);
    if (used) Own::each([&](int v) AL_INLINE { total.at[v] += own.at[v] * weight; });
  }
  Own::each([&](int v) AL_INLINE { shared[v][al::thread_x()] = total.at[v]; });
  al::barrier();
  if (al::thread_x() >= kTurnThreads) return;
  AL_NO_UNROLL
  for (int turn = 1; turn < turns; ++turn)
    Own::each([&](int v) AL_INLINE { total.at[v] += shared[v][turn * kTurnThreads + al::thread_x()]; });
  const Row out(p.out, token);
  Own::each([&](int v) AL_INLINE {
    const int column = wanted * kSpan + Own::column(v);
    out.write(column, p.product.layers.outputs - column, total.at[v]);
  });
}

}  // namespace
}  // namespace exl3

#if AL_SHARED_TILES
AL_KERNEL(exl3_finish_shared, p) { exl3::finish(p); }
AL_KERNEL(exl3_combine_shared, p) { exl3::combine(p); }
#else
AL_KERNEL(exl3_finish, p) { exl3::finish(p); }
AL_KERNEL(exl3_combine, p) { exl3::combine(p); }
#endif

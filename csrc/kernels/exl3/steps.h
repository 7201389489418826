// Launches the steps of a layer. For the launcher.
#pragma once

#include "../products/arena.h"
#include "params.h"

namespace exl3 {

using products::Arena;

inline Kind kind_for(int rows, int experts, bool portable) {
  // Half of the experts get more than their even share.
  const int few = experts > 1 ? batch_rows(kFew) * 5 / 8 * experts : 0;
  return portable || !al::kHasMatrix ? kPortable : rows <= al::max(few, batch_rows(kFew)) ? kFew : kMany;
}

inline i64 workspace_for(const Layers& layers, i64 rows) {
  return rows * layers.sides * (2 * i64(kSpan) * layers.k_spans() + 4 * i64(kSpan) * layers.output_spans() + 16) +
         al::min<i64>(rows, 32) * 4 * kSpan * AL_EXL3_MOST_BLOCKS + 1024;
}

// So that 31 bits count the spans of all batches, which may have a row each.
inline i64 most_rows(const Layers& layers, i64 limit) {
  return al::min(limit, (i64(1) << 30) / (i64(layers.sides) * layers.output_spans() * layers.k_spans()));
}

// Rows of some experts, or with no batches, of the one layer.
struct Routed {
  Kind kind;
  int rows, experts;
  experts::Sorted sorted;

  int most_batches() const {
    return sorted.batches ? experts::most_groups(rows, experts, batch_rows(kind))
                          : al::ceil_div(rows, batch_rows(kind));
  }
};

class Steps {
 public:
  Steps(const Layers& layers, const Routed& routed, Arena arena, al_stream stream) : routed_(routed), stream_(stream) {
    const i64 rows = i64(routed.rows) * layers.sides;
    p_ = {layers,
          routed.rows,
          __builtin_ctz(batch_rows(routed.kind)),
          routed.sorted.batches,
          routed.sorted.batch_count,
          routed.sorted.batch_of,
          arena.take<f16>(rows * layers.k_spans() * kSpan),
          arena.take<Note>(rows),
          arena.take<float>(rows * layers.output_spans() * kSpan),
          arena.take<float>(0),
          0,
          false};
  }

  // For one layer whose product is not ours. So its sums are whole, and no kernel may start early.
  Steps(const Layers& layer, int rows, f16* rotated, Note* notes, float* sums, al_stream stream)
      : routed_{kMany, rows, 1, {}},
        stream_(stream),
        p_{layer, rows, 0, nullptr, nullptr, nullptr, rotated, notes, sums, nullptr, 1, true},
        starts_early_(false) {}

  // `from` has only where x comes from. A few rows are each spread over several blocks, down to four waves that
  // transform.
  al_status rotate(RotateParams from, int units) const {
    const bool few = al::kGpu && p_.rows * p_.layers.sides < units;
    const int threads = whole_waves(p_.layers.k_spans() * kRotateLanes, few ? kRotateThreads : 256);
    from.product = p_, from.parts_log2 = 0, from.block_sides = few ? 1 : p_.layers.sides;
    while (few && threads > 4 * al::kWave << from.parts_log2 && p_.rows << from.parts_log2 < 16) ++from.parts_log2;
    return launch(exl3_rotate, {i64(p_.rows) << from.parts_log2, threads, p_.layers.sides / from.block_sides},
                  p_.layers.k, from);
  }

  // Rotates and multiplies.
  al_status multiply(const RotateParams& from) {
    int units;
    if (const al_status status = al::compute_units(&units)) return status;
    const i64 tiles = i64(routed_.most_batches()) * p_.layers.sides * p_.layers.output_spans();
    const int places = units * resident(routed_.kind);
    // Experts' batches differ in their rows, and so in their time. Enough whole tiles even that out.
    p_.whole_tiles = al::kGpu && p_.batches && tiles >= 4 * places;
    p_.blocks = p_.whole_tiles ? tiles : al::min(places, AL_EXL3_MOST_BLOCKS * 32 / al::max(p_.batch_rows(), 32));

    shared_tiles_ = al::kGpu && 2 * tiles <= p_.blocks;

    const al_status status = rotate(from, units);
    al::Kernel<Product>* kernel = &exl3_portable;
    if constexpr (al::kHasMatrix)
      kernel = routed_.kind == kFew ? &exl3_few : routed_.kind == kMany ? &exl3_many : kernel;
    return status ? status : launch(*kernel, {p_.blocks, kProductThreads}, i64(p_.layers.k) * p_.layers.outputs, p_);
  }

  al_status finish(const Values& out, const Values& bias, const Values& gate, experts::Activation activation) const {
    al::Kernel<FinishParams>* kernel = &exl3_finish;
    if constexpr (al::kGpu && !AL_DECODED) kernel = shared_tiles_ ? &exl3_finish_shared : kernel;
    const int lanes = p_.layers.output_spans() * finish_lanes(shared_tiles_),
              threads = whole_waves(lanes, al::block_size(128));
    return launch(*kernel, {al::ceil_div(lanes, threads), threads, p_.rows}, p_.layers.outputs,
                  FinishParams{p_, out, bias, gate, activation});
  }

  al_status combine(const Values& out, const Values& weights, const experts::Choices& choices) const {
    al::Kernel<CombineParams>* kernel = &exl3_combine;
    if constexpr (al::kGpu) kernel = shared_tiles_ ? &exl3_combine_shared : kernel;
    const al::Grid grid{al::ceil_div(p_.layers.output_spans() * finish_lanes(shared_tiles_), kTurnThreads),
                        whole_waves(choices.top_k * kTurnThreads, kFinishThreads), p_.rows / choices.top_k};
    return launch(*kernel, grid, p_.layers.outputs, CombineParams{p_, out, weights, choices, routed_.sorted.places});
  }

 private:
  static int whole_waves(int threads, int most) {
    return al::min<i64>(al::ceil_div(threads, al::kWave) * al::kWave, al::block_size(most));
  }

  template <class Params>
  al_status launch(al::Kernel<Params>& kernel, al::Grid grid, i64 row_work, const Params& params) const {
    grid.early_start = starts_early_, grid.bytes = 8 * row_work * p_.rows * p_.layers.sides;
    return al::launch(kernel, grid, stream_, params);
  }

  Routed routed_;
  al_stream stream_;
  Product p_;
  bool shared_tiles_ = false, starts_early_ = true;
};

}  // namespace exl3

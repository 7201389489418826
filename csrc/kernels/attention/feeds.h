// The four ways in which a block's waves come by their tiles. Each calls prepare() once its first loads are under way,
// and then a barrier.
#pragma once

#include "stages.h"

namespace attention {

// The tiles that some waves take: every `step` tokens from `first` on, up to `end`.
template <class BlockWork>
struct Walk {
  const Params& given;
  const BlockWork& work;
  Range range;
  int first, end, step;

  AL_DEVICE bool has(int ahead) const { return first + ahead * step < end; }

  AL_DEVICE TileBlocks look_up(int ahead) const {
    return TileBlocks::of(al::reread(given), work, range, first + ahead * step);
  }

  AL_DEVICE CachedTile tile(int ahead, TileBlocks blocks) const {
    return {al::reread(given).cache, range, blocks, work.head, first + ahead * step, has(ahead)};
  }
};

// From the cache into registers. If those allow, blocks are looked up a turn ahead.
template <class BlockWork, class Wave, class Prepare>
AL_DEVICE void take_directly(Walk<BlockWork> walk, Wave& wave, Prepare prepare) {
  constexpr bool kLooksAhead = D <= 128;
  TileBlocks next = kLooksAhead && walk.has(0) ? walk.look_up(0) : TileBlocks{};
  prepare();
  al::barrier();
  AL_NO_UNROLL
  for (; walk.has(0); walk.first += walk.step) {
    const auto tile = walk.tile(0, kLooksAhead ? next : walk.look_up(0));
    if (kLooksAhead) next = walk.look_up(1);
    wave.add(CachedTile::View{tile, Wave::origins()}, walk.first);
  }
}

// Through a stage of the wave's own. Each side is refilled as soon as it has been read, as a batch of copies.
template <class BlockWork, class Wave, class Stage, class Prepare>
AL_DEVICE void take_own(Walk<BlockWork> walk, Wave& wave, Stage& stage, Prepare prepare) {
  const Filler<kNarrow, Stage> filler(walk.given.cache, walk.work.head);
  const auto fill_keys = [&](const CachedTile& tile) {
    al::wave_barrier();
    if (tile.seen()) filler.template fill<0, 0>(stage, tile);
    al::end_copies();
  };
  const auto fill_values = [&](const CachedTile& tile) {
    al::wave_barrier();
    if (tile.seen()) filler.template fill<1, 1>(stage, tile);
    al::end_copies();
  };
  const auto await_side = [] { al::await_copies<1>(), al::wave_barrier(); };
  TileBlocks own = {}, next = {};
  if (walk.has(0)) own = walk.look_up(0), next = walk.look_up(1);
  fill_keys(walk.tile(0, own)), fill_values(walk.tile(0, own));
  prepare();
  const typename Stage::View view{stage, walk.given.cache, {walk.given.cache, walk.work.head, Wave::origins()}};
  al::barrier();
  AL_NO_UNROLL
  for (; walk.has(0); walk.first += walk.step) {
    const CachedTile coming = walk.tile(1, next);
    next = walk.look_up(2);
    await_side();
    wave.add(view, walk.first, [&] { fill_keys(coming); }, await_side);
    fill_values(coming);
  }
}

// Through stages that all waves share. With two, the next tile arrives meanwhile.
template <Kind K, class BlockWork, class Wave, class Stage, int Stages, class Prepare>
AL_DEVICE void take_shared(Walk<BlockWork> walk, Wave& wave, Stage (&stages)[Stages], Prepare prepare) {
  if (!walk.has(0)) return;
  TileBlocks next = walk.look_up(0);
  const auto new_filler = [&] { return Filler<K, Stage>(al::reread(walk.given).cache, walk.work.head); };
  const auto kept = new_filler();  // 16-bit tiles leave no registers for it
  const auto start = [&](Stage& stage, int ahead) {
    (kFormat == kDense ? new_filler() : kept).template fill<0, 1>(stage, walk.tile(ahead, next));
    next = walk.look_up(ahead + 1);
  };
  start(stages[0], 0);
  prepare();
  const typename Stage::Places places(al::reread(walk.given).cache, walk.work.head, Wave::origins());
  AL_NO_UNROLL
  for (int turn = 0; walk.has(0); walk.first += walk.step, turn ^= Stages - 1) {
    al::wait_for_copies<0>();
    al::barrier();
    if (Stages == 2 && walk.has(1)) start(stages[turn ^ (Stages - 1)], 1);
    if (wave.sees(walk.first))
      wave.add(typename Stage::View{stages[turn], al::reread(walk.given).cache, places}, walk.first);
    if (Stages == 1) al::barrier();
    if (Stages == 1 && walk.has(1)) start(stages[0], 1);
  }
}

// Through one stage that all waves share, from a cache that is not plain.
template <class BlockWork, class Wave, class Stage, class Prepare>
AL_DEVICE void take_by_items(Walk<BlockWork> walk, Wave& wave, Stage& stage, Prepare prepare) {
  if (!walk.has(0)) return;
  prepare();
  const typename Stage::Places places(al::reread(walk.given).cache, walk.work.head, Wave::origins());
  AL_NO_UNROLL
  for (; walk.has(0); walk.first += walk.step) {
    fill_by_items(stage, al::reread(walk.given), walk.work, walk.range, walk.first);
    al::barrier();
    if (wave.sees(walk.first)) wave.add(typename Stage::View{stage, al::reread(walk.given).cache, places}, walk.first);
    al::barrier();
  }
}

}  // namespace attention

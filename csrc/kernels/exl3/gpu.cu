// A GPU's product, of the kind AL_KIND. The coded tiles and x come through LDS; each wave decodes its own columns' tiles
// once, into registers, for all rows of the batch.
#include "exp.h"
#define AL_RESIDENT_BLOCKS (AL_KIND == 2 ? 2 : AL_KIND == 1 ? X_RES_MANY : X_RES)
#include "decoder.h"
#include "engines.h"

namespace exl3 {
namespace {

constexpr Kind kKind = Kind(AL_KIND);
constexpr int kRows = batch_rows(kKind), kTileRows = kStageDepth / 16, kTileColumns = kSpan / 16;
using Engine = al::Pick<kKind == kPortable, DotEngine<kRows>, MatrixEngine<kRows>>;

// Tiles lie as far apart as those of 8 bits must, so that no address depends on the bitrate.
struct alignas(16) Stage {
  u8 tiles[kTileRows][kTileColumns][256], x[kRows * Engine::kPitch];
};

constexpr int kStages = al::kCopiesToShared && kKind == kFew ? X_STAGES : 2;

// A thread's part in filling stages, in pieces of 16 bytes. Without copies in the background, they wait in registers.
class Feed {
  static constexpr int kRowPieces = kTileColumns * 16, kRowsAtOnce = kProductThreads / kRowPieces;  // of tiles, at most
  static constexpr int kXRowsAtOnce = kProductThreads / 8, kTilePasses = kTileRows / kRowsAtOnce, kXPasses = al::ceil_div(kRows, kXRowsAtOnce);

 public:
  AL_DEVICE explicit Feed(const Segment& segment) : tile_row_(2 * segment.format.tile_row) {
    const u32 thread = al::thread_x(), piece = thread % kRowPieces, row = thread / kRowPieces, half_bits = segment.format.half_bits;
    const u32 tile = piece / half_bits;
    has_tile_ = tile < kTileColumns, tile_place_ = row * sizeof(Stage::tiles[0]) + tile * 256 + (piece - tile * half_bits) * 16;
    tiles_ = reinterpret_cast<const u8*>(segment.trellis) + al::u64(row) * tile_row_ + piece * 16;
    x_ = reinterpret_cast<const u8*>(segment.x) + x_thread() / 8 * 2 * segment.x_pitch + x_thread() % 8 * 16;
    x_pitch_ = 2 * segment.x_pitch, x_rows_ = segment.rows - x_thread() / 8;
  }

  AL_DEVICE void start_tiles(Stage& stage) {
    if (!has_tile_) return;
    AL_EACH (pass, kTilePasses) {
      start(held_tiles_[pass], tile_place(stage, pass), tiles_);
      tiles_ = al::step_on(tiles_, kRowsAtOnce, tile_row_);
    }
  }

  AL_DEVICE void start_x(Stage& stage) {
    if (x_rows_ <= 0) return;
    AL_EACH (pass, kXPasses) {
      if (pass * kXRowsAtOnce < x_rows_) start(held_x_[pass], x_place(stage, pass), al::step_on(x_, pass * kXRowsAtOnce, x_pitch_));
    }
    x_ += 2 * kStageDepth;
  }

  // Rows of x past the batch's last become zeros here. Copies leave them as they were, which harms no sum that is kept.
  AL_DEVICE void land(Stage& stage) const {
    AL_EACH (pass, al::kCopiesToShared ? 0 : kTilePasses) {
      if (has_tile_) al::store(tile_place(stage, pass), held_tiles_[pass]);
    }
    AL_EACH (pass, al::kCopiesToShared ? 0 : kXPasses) {
      if (pass * kXRowsAtOnce + x_thread() / 8 < kRows) al::store(x_place(stage, pass), held_x_[pass]);
    }
  }

 private:
  using Piece = al::Pack<u8, 16>;

  // The last threads have no tiles to copy at low bitrates, so x starts with them.
  static AL_DEVICE u32 x_thread() { return kProductThreads - 1 - u32(al::thread_x()) % kProductThreads; }

  template <class Byte>
  static AL_DEVICE void start(Piece& held, Byte* to, const u8* from) {
    if constexpr (al::kCopiesToShared) {
      al::copy_to_shared<16, X_CA>(to, from, true);
    } else {
      held = al::load<16>(from);
    }
  }

  AL_DEVICE u8* tile_place(Stage& stage, int pass) const {
    return reinterpret_cast<u8*>(&stage) + tile_place_ + pass * kRowsAtOnce * sizeof(Stage::tiles[0]);
  }
  static AL_DEVICE u8* x_place(Stage& stage, int pass) {
    return stage.x + (pass * kXRowsAtOnce + x_thread() / 8) * Engine::kPitch + x_thread() % 8 * 16;
  }

  const u8 *tiles_, *x_;
  u32 tile_row_, tile_place_, x_pitch_;
  int x_rows_;
  bool has_tile_;
  Piece held_tiles_[kTilePasses] = {}, held_x_[kXPasses] = {};
};

template <class Decoder>
AL_DEVICE void take_stages(const Segment& segment, const Decoder& decoder, Feed& feed, Stage (&stages)[kStages], Engine& engine) {
  typename Decoder::Run runs[Engine::kColumns][Engine::kPacks];
  AL_EACH (i, Engine::kColumns)
    AL_EACH (j, Engine::kPacks) runs[i][j] = decoder.run(Engine::column(i), Engine::pack(j));
  AL_NO_UNROLL
  for (int left = segment.stages, turn = 0, free = kStages - 1; left > 0; --left, free = turn, turn = turn + 1 < kStages ? turn + 1 : 0) {
    feed.land(stages[turn]);
    al::await_copies<kStages - 2>();
    al::shared_barrier();
    if (left >= kStages) feed.start_tiles(stages[free]), feed.start_x(stages[free]);
    al::end_copies();
    const auto step = [&](int number) AL_INLINE {
      Engine::Decoded decoded[kWaveTiles];
      AL_EACH (t, kWaveTiles)
        AL_EACH (i, Engine::kColumns)
          AL_EACH (j, Engine::kPacks) {
            al::Elements<al::Vec<u32, 2>, 2> halves;
            AL_EACH (half, 2) halves.at[half] = decoder.decode(stages[turn].tiles[2 * number + half][al::wave_number() * kWaveTiles + t], runs[i][j]);
            decoded[t].at[i][j] = al::bit_cast<al::Pack<f16, 8>>(halves);
          }
      engine.multiply(decoded, stages[turn].x + 64 * number, segment.rows);
    };
    if constexpr (kKind == kFew && al::kCopiesToShared) {
      AL_EACH (number, kStageDepth / 32) step(number);
    } else {
      AL_NO_UNROLL
      for (int number = 0; number < kStageDepth / 32; ++number) step(number);
    }
  }
}

// The kernel before is `rotate`, so all but the rotated x may be read without waiting for it.
AL_DEVICE void run(const Product& p) {
  AL_SHARED Stage stages[kStages];
  Schedule(p).each_segment(p, [&](const Segment& segment) AL_INLINE {
    Feed feed(segment);
    AL_EACH (ahead, kStages - 1) {
      if (ahead < segment.stages) feed.start_tiles(stages[ahead]);
    }
    al::wait_for_inputs();
    AL_EACH (ahead, kStages - 1) {
      if (ahead < segment.stages) feed.start_x(stages[ahead]);
      al::end_copies();
    }
    Engine engine;
    with_decoder<kKind != kPortable>(segment.format, [&](const auto& decoder) AL_INLINE { take_stages(segment, decoder, feed, stages, engine); });
    engine.store(segment.sums + al::wave_number() * kWaveTiles * 16, segment.sums_pitch, segment.rows);
    al::shared_barrier();
  });
  al::wait_for_inputs();  // a block with no segment must not let the next kernel start early either
}

}  // namespace
}  // namespace exl3

#if AL_KIND == 0
AL_KERNEL(exl3_few, p) { exl3::run(p); }
#elif AL_KIND == 1
AL_KERNEL(exl3_many, p) { exl3::run(p); }
#else
AL_KERNEL(exl3_portable, p) { exl3::run(p); }
#endif

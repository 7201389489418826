// A GPU's product, of the kind AL_KIND. The coded tiles and x come through LDS; each wave decodes its own columns'
// tiles once, into registers, for all rows of the batch.
#define AL_RESIDENT_BLOCKS exl3::resident(exl3::Kind(AL_KIND))
#include "decoder.h"
#include "engines.h"

namespace exl3 {
namespace {

constexpr Kind kKind = Kind(AL_KIND);
constexpr int kStageDepth = al::kCopiesToShared && kKind == kFew ? 128 : 64;
constexpr int kRows = batch_rows(kKind), kTileRows = kStageDepth / 16, kTileColumns = kSpan / 16;
using Engine = al::Pick<kKind == kPortable, DotEngine<kRows, kStageDepth>, MatrixEngine<kRows, kStageDepth>>;

// Tiles lie as far apart as those of 8 bits must, so that no address depends on the bitrate.
struct alignas(16) Stage {
  u8 tiles[kTileRows][kTileColumns][256], x[kRows * Engine::kPitch];
};

union Shared {
  Stage stages[2];
  u8 least[kKind == kFew && al::kMaxCluster > 1 ? 46 << 10 : 1];  // if a fifth block fitted, some units would get three
};

// A thread's part in filling stages, in pieces of 16 bytes. Without copies in the background, they wait in registers.
class Feed {
  static constexpr int kRowPieces = kTileColumns * 16, kRowsAtOnce = kProductThreads / kRowPieces;  // of tiles, at most
  static constexpr int kXPieces = kStageDepth / 8, kXRowsAtOnce = kProductThreads / kXPieces,
                       kTilePasses = kTileRows / kRowsAtOnce, kXPasses = al::ceil_div(kRows, kXRowsAtOnce);

 public:
  AL_DEVICE explicit Feed(const Segment& segment) : tile_row_(2 * segment.format.tile_row) {
    const u32 thread = al::thread_x(), piece = thread % kRowPieces, row = thread / kRowPieces,
              half_bits = segment.format.half_bits;
    const u32 tile = piece / half_bits;
    has_tile_ = tile < kTileColumns,
    tile_place_ = row * sizeof(Stage::tiles[0]) + tile * 256 + (piece - tile * half_bits) * 16;
    tiles_ = reinterpret_cast<const u8*>(segment.trellis) + al::u64(row) * tile_row_ + piece * 16;
    x_ = reinterpret_cast<const u8*>(segment.x) + x_thread() / kXPieces * 2 * segment.x_pitch +
         x_thread() % kXPieces * 16;
    x_pitch_ = 2 * segment.x_pitch, x_rows_ = segment.rows - x_thread() / kXPieces;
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
      if (pass * kXRowsAtOnce < x_rows_)
        start(held_x_[pass], x_place(stage, pass), al::step_on(x_, pass * kXRowsAtOnce, x_pitch_));
    }
    x_ += 2 * kStageDepth;
  }

  // Rows of x past the batch's last become zeros here. Copies leave them as they were, which harms no sum that is kept.
  AL_DEVICE void land(Stage& stage) const {
    al::wait_for_copies<0>();
    AL_EACH (pass, al::kCopiesToShared ? 0 : kTilePasses) {
      if (has_tile_) al::arch::store(tile_place(stage, pass), held_tiles_[pass]);
    }
    AL_EACH (pass, al::kCopiesToShared ? 0 : kXPasses) {
      if (pass * kXRowsAtOnce + x_thread() / kXPieces < kRows) al::arch::store(x_place(stage, pass), held_x_[pass]);
    }
  }

 private:
  using Piece = al::Vec<u32, 4>;

  // The last threads have no tiles to copy at low bitrates, so x starts with them.
  static AL_DEVICE u32 x_thread() { return kProductThreads - 1 - u32(al::thread_x()) % kProductThreads; }

  template <class Byte>
  static AL_DEVICE void start(Piece& held, Byte* to, const u8* from) {
    if constexpr (al::kCopiesToShared) {
      al::copy_to_shared(to, from, true);
    } else {
      held = al::arch::load<Piece>(from);
    }
  }

  AL_DEVICE u8* tile_place(Stage& stage, int pass) const {
    return reinterpret_cast<u8*>(&stage) + tile_place_ + pass * kRowsAtOnce * sizeof(Stage::tiles[0]);
  }
  static AL_DEVICE u8* x_place(Stage& stage, int pass) {
    return stage.x + (pass * kXRowsAtOnce + x_thread() / kXPieces) * Engine::kPitch + x_thread() % kXPieces * 16;
  }

  const u8 *tiles_, *x_;
  u32 tile_row_, tile_place_, x_pitch_;
  int x_rows_;
  bool has_tile_;
  Piece held_tiles_[kTilePasses] = {}, held_x_[kXPasses] = {};
};

// AMD's compiler would load for all steps first, and run out of registers.
constexpr bool kUnrolls = al::kCopiesToShared && kKind != kPortable;

template <class Decoder>
AL_DEVICE void take_stages(const Segment& segment, const Decoder& decoder, Feed& feed, Stage (&stages)[2], int rows) {
  Engine engine;
  typename Decoder::Run runs[Engine::kColumns][Engine::kPacks];
  AL_EACH (i, Engine::kColumns)
    AL_EACH (j, Engine::kPacks) runs[i][j] = decoder.run(Engine::column(i), Engine::pack(j));
  AL_NO_UNROLL
  for (int left = segment.spans * (kSpan / kStageDepth), turn = 0; left > 0; --left, turn ^= 1) {
    feed.land(stages[turn]);
    al::shared_barrier();
    if (left > 1) feed.start_tiles(stages[turn ^ 1]), feed.start_x(stages[turn ^ 1]);
    const auto step = [&](int number) AL_INLINE {
      Engine::Decoded decoded[kWaveTiles];
      AL_EACH (t, kWaveTiles)
        AL_EACH (i, Engine::kColumns)
          AL_EACH (j, Engine::kPacks) {
            al::Elements<al::Vec<u32, 2>, 2> halves;
            AL_EACH (half, 2)
              halves.at[half] =
                  decoder.decode(stages[turn].tiles[2 * number + half][al::wave_number() * kWaveTiles + t], runs[i][j]);
            decoded[t].at[i][j] = al::bit_cast<al::Pack<f16, 8>>(halves);
          }
      engine.multiply(decoded, stages[turn].x + 64 * number, rows);
    };
    if constexpr (kUnrolls) {
      AL_EACH (number, kStageDepth / 32) step(number);
    } else {
      AL_NO_UNROLL
      for (int number = 0; number < kStageDepth / 32; ++number) step(number);
    }
  }
  engine.store(segment.sums + al::wave_number() * kWaveTiles * 16, segment.sums_pitch, al::min(segment.rows, rows));
}

// The kernel before is `rotate`, so all but the rotated x may be read without waiting for it.
AL_DEVICE void run(const Product& p) {
  AL_SHARED Shared shared;
  auto& stages = shared.stages;
  Schedule(p).each_segment(p, [&](const Segment& segment) AL_INLINE {
    Feed feed(segment);
    feed.start_tiles(stages[0]);
    al::wait_for_inputs();
    feed.start_x(stages[0]);
    with_decoder<kKind != kPortable>(segment.format, [&](auto decoder) AL_INLINE {
      const auto take = [&](int rows) AL_INLINE { take_stages(segment, decoder, feed, stages, rows); };
      if constexpr (kKind == kPortable) {  // with no branch on the rows inside the loop, more of it overlaps
        segment.rows <= 1 ? take(1) : segment.rows <= 6 ? take(6) : take(16);
      } else if constexpr (!kUnrolls || !decltype(decoder)::kNibbles) {
        take(al::max(segment.rows, 16));
      } else if constexpr (kKind == kFew) {
        segment.rows <= 8 ? take(8) : take(16);
      } else {
        segment.rows <= 16 ? take(16) : segment.rows <= 32 ? take(32) : segment.rows <= 48 ? take(48) : take(64);
      }
    });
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

// One tile. The launch rows decide which are built.
#define AL_RESIDENT_BLOCKS gemm::kTile.resident

#if AL_TILE_CASE >= 2
#include "tma_tile.h"
#else
#include "pipeline.h"
#endif

#define AL_DEFINE_TILE(name)                           \
  AL_DECLARE_TILE(name, AL_TILE_CASE, AL_TILE_FIELDS); \
  AL_KERNEL(name, p) { gemm::run(p); }
AL_DEFINE_TILE(AL_TILE_NAME)

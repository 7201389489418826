// Prints what gemm's cost model chooses for TOKENS OUTPUTS K UNITS WORKSPACE_BYTES.
#include <stdio.h>
#include <stdlib.h>

#include "dispatch.h"

al::KernelHandle::KernelHandle(const char* symbol, int max_threads) : symbol(symbol), max_threads(max_threads) {}

int main(int, char** arguments) {
  using namespace gemm;
  Params p = {};
  p.slots = atoi(arguments[1]), p.outputs = atoi(arguments[2]), p.k = atoi(arguments[3]);
  p.weight.row = p.x.row = p.k, p.weight.column = p.x.column = 1;
  const Choice choice = choose(p, {atoi(arguments[4]), atol(arguments[5]), nullptr});
  const Tile& tile = choice.built->tile;
  const Grid& grid = choice.grid;
  const i64 partials = grid.sets ? i64(grid.sharers + grid.sets - 1) * grid.gang << choice.pairs : 0;
  printf("%d %d %u %u %u %ld\n", tile.for_case, tile.tokens, grid.workers << choice.pairs, grid.sets, grid.sharers,
         partials * tile.rows * tile.tokens * 4);
}

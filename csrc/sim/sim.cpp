// Launches on the simulator, on the calling thread. See docs/simulator.md.
#include <link.h>
#include <stdlib.h>

#include "../runtime/status.h"
#include "checks.h"
#include "lane_builtins.h"
#include "math_builtins.h"
#include "matrix_builtins.h"

namespace {

using al::i64;
using al::u64;

constexpr int kPoison = 0xff;  // a NaN in every float type

// The kernels' LDS is this library's thread-local block, and their constant tables are in its image.
int find_segments(dl_phdr_info* library, size_t, void* machine) {
  Machine& m = *static_cast<Machine*>(machine);
  m.constants = {library->dlpi_addr, 0};
  for (const auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; ++segment) {
    if (segment->p_type == PT_LOAD) m.constants.bytes = segment->p_vaddr + segment->p_memsz;
    if (segment->p_type == PT_TLS) m.lds = {reinterpret_cast<u64>(library->dlpi_tls_data), segment->p_memsz};
  }
  return m.constants.holds(reinterpret_cast<u64>(&find_segments), 1);
}

// Copies `from` over the LDS, or poisons it, and spares the session.
void overwrite_lds(const Machine& m, const char* from) {
  const Session kept = session;
  void* lds = reinterpret_cast<void*>(m.lds.low);
  from ? __real_memmove(lds, from, m.lds.bytes) : __real_memset(lds, kPoison, m.lds.bytes);
  __real_memmove(&session, &kept, sizeof kept);  // a wrapped copy would consult the session first
}

struct Zeroed {
  explicit Zeroed(u64 bytes) : data(calloc(bytes, 1)) {}
  Zeroed(const Zeroed&) = delete;
  ~Zeroed() { free(data); }
  void* data;
};

al_status refuse(const char* why) {
  snprintf(session.fault, sizeof session.fault, "%s", why);
  return kFault;
}

}  // namespace

al_status al::launch_untyped(KernelHandle& kernel, const Grid& grid, al_stream, const void* params) {
  if (session.fault[0]) return kFault;
  if (!session.arrays) return refuse("the simulator runs only calls made through aiter_lite");
  const Stacks stacks;
  const Zeroed machine(sizeof(Machine));
  if (!stacks || !machine.data) return refuse("the simulator is out of memory");
  Machine& m = *static_cast<Machine*>(machine.data);
  dl_iterate_phdr(find_segments, &m);
  const Zeroed uses(m.lds.bytes * sizeof(LdsByte)), before(m.lds.bytes);
  if (!uses.data || !before.data) return refuse("the simulator is out of memory");
  m.kernel = &kernel, m.grid = &grid, m.params = params, m.threads = grid.threads_x * grid.threads_y;
  m.lds_bytes = static_cast<LdsByte*>(uses.data);
  for (const i64* entry = session.arrays; *entry;) entry = m.arrays[m.array_count++].read(entry);
  session.machine = &m;

  // A launcher's own thread-local variables lie among the LDS too.
  __real_memmove(before.data, reinterpret_cast<void*>(m.lds.low), m.lds.bytes);
  const i64 blocks = grid.blocks_x * grid.blocks_y, step = random_below(2) ? 1 : blocks - 1;
  m.block = random_below(blocks);
  for (i64 done = 0; done < blocks; ++done, m.block = (m.block + step) % blocks) {
    overwrite_lds(m, nullptr);
    if (!run_block(m, stacks)) break;
  }
  overwrite_lds(m, static_cast<char*>(before.data));
  return session.fault[0] ? kFault : AL_OK;
}

// Few, so that small problems take several rounds of blocks.
al_status al::compute_units(int* count) {
  *count = 5;
  return AL_OK;
}

// A plan calls these around a module's function. The second reports a fault even if the launcher has dropped it.
#pragma GCC visibility push(default)
extern "C" void al_sim_begin(u64 seed, i64 max_steps, const i64* arrays) {
  session = {nullptr, nullptr, arrays, seed, max_steps, {}};
}

extern "C" al_status al_sim_end() {
  session.arrays = nullptr;
  return session.fault[0] ? kFault : AL_OK;
}
#pragma GCC visibility pop

void al_bind_runtime(void*) {}
al_status al_enter_device(int, int*) { return AL_OK; }
void al_leave_device(int) {}
al_status al_preload() { return AL_OK; }
const char* al_status_text(al_status status) { return session.fault[0] ? session.fault : own_status_text(status); }

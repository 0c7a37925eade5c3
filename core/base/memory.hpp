#pragma once

#include <cstdint>

namespace mbridge {

// Makes large blocks return to the system when they are freed. By default each thread's heap keeps its own.
void keep_heaps_small();

// How much a job's I/O buffers may take. A plan of very many tensors leaves them less, so that the whole process
// stays within 256 MiB. It first returns what planning has freed to the system.
uint64_t room_for_buffers();

}  // namespace mbridge

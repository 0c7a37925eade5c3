#include "core/train/memory_report.hpp"

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge::train {

std::string describe_memory(const graph::Executor& executor) {
  std::multimap<size_t, std::string, std::greater<>> by_size;
  for (const auto& [purpose, bytes] : executor.bytes_by_purpose()) by_size.emplace(bytes, purpose);
  std::vector<std::string> parts;
  for (const auto& [bytes, purpose] : by_size) {
    if (bytes > 0) parts.push_back(purpose + " " + format_bytes(bytes));
  }
  return fmt::format("{} ({})", format_bytes(executor.total_bytes()), list_some(parts, parts.size()));
}

void require_room(const graph::Executor& executor, int neighbours, const std::function<std::string()>& advice) {
  // For file buffers, and on a GPU for NCCL's buffers and the kernels that load at their first use.
  const size_t besides = executor.backend().is_host() ? size_t{128} << 20 : size_t{1536} << 20;
  const size_t free = executor.backend().free_bytes() / neighbours;
  if (executor.total_bytes() + besides <= free) return;
  fail("not enough memory: {} are needed, and {} has {} free{}. {}", describe_memory(executor),
       executor.backend().description(), format_bytes(free),
       neighbours > 1 ? fmt::format(" for each of its {} ranks", neighbours) : "", advice());
}

}  // namespace mbridge::train

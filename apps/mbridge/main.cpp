#include "apps/mbridge/command.hpp"

namespace mbridge::app {
void add_selftest(Command& program);
}  // namespace mbridge::app

int main(int argc, char** argv) {
  using namespace mbridge::app;
  return run_program(argc, argv, [](Command& program) { add_selftest(program); });
}

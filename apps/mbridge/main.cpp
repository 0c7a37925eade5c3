#include "apps/mbridge/command.hpp"

int main(int argc, char** argv) {
  using namespace mbridge::app;
  return run_program(argc, argv, [](Command&) {});
}

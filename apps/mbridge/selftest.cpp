#include "apps/mbridge/command.hpp"

namespace mbridge::app {

// No back end exists yet, so there is no command to offer.
void add_selftest(Command& /*program*/) {}

}  // namespace mbridge::app

#pragma once

#include "core/authoring/subject.hpp"
#include "core/parallel/layout.hpp"

// The single checks. Each may also fail by throwing.
namespace mbridge::authoring {

Finding check_abi(const Path& library);
Finding check_coverage(const Subject& subject);
Finding check_round_trip(const Subject& subject, const Path& scratch);

// These two need a subject that can be run.
Finding check_gradients(const Subject& subject);
Finding check_layout(const Subject& subject, const parallel::Layout& layout);  // only inside isolated()

}  // namespace mbridge::authoring

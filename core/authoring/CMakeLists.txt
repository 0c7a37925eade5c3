mbridge_library(authoring
  SOURCES
    check.cpp conversion_checks.cpp gradient_check.cpp isolation.cpp layout_check.cpp new_plugin.cpp probe.cpp
    subject.cpp
  USES mbridge_train)

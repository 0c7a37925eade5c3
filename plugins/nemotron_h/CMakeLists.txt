mbridge_add_plugin(nemotron_h nemotron_h.cpp TEST_MODELS tiny)

mbridge_add_plugin(deepseek deepseek.cpp TEST_MODELS tiny)

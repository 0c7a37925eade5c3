mbridge_add_plugin(gpt_oss gpt_oss.cpp TEST_MODELS tiny)

mbridge_add_plugin(qwen3_vl qwen3_vl.cpp TEST_MODELS test_models/dense test_models/moe)

mbridge_add_plugin(deepseek deepseek.cpp)
